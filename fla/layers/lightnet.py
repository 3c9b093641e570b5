"""You Only Scan Once: Efficient Multi-dimension Sequential Modeling with LightNet (2024)."""

from torch import Tensor

from fla.layers.base.linear import LinearMixer
from fla.ops.lightnet import LIGHTNET
from fla.state.protocol import MixerState

__all__ = ["LightNetAttention"]


class LightNetAttention(LinearMixer):
    """Keys are a softmax over time. K is `expand_ratio`; the state is [N, H, V, K], with the sums in `ffn_state`.

    The output norm has the epsilon that checkpoints were trained with, not `norm_eps`.
    """

    def __init__(
        self,
        mode: str = "chunk",
        hidden_size: int = 1024,
        num_heads: int | None = None,
        expand_ratio: int | None = 128,
        use_short_conv: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        gate_low_rank_dim: int = 128,
        elementwise_affine: bool = True,
        norm_eps: float = 1e-5,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(locals())
        self.size_by_expansion(num_heads)
        self.add_inputs("always", "q")
        self.add_inputs("never", "kv")
        self.add_convolutions()
        self.add_output("g_norm", self.low_rank(gate_low_rank_dim, self.value_dim), wide=True, eps=1e-6)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        return self.output(state.recur(LIGHTNET, *self.project(x, state), state_v_first=True), x)
