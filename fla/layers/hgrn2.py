"""HGRN2: Gated Linear RNNs with State Expansion (Qin et al., 2024)."""

from torch import Tensor

from fla.layers.hgrn import FlooredMixer
from fla.ops.gla import GLA
from fla.state.protocol import MixerState

__all__ = ["HGRN2Attention"]


class HGRN2Attention(FlooredMixer):
    """GLA whose key is what the gate forgets. K is `expand_ratio`, and `num_heads` counts only if that is None.

    The state is [N, H, V, K]. The output norm has the epsilon that checkpoints were trained with, not `norm_eps`.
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
        elementwise_affine: bool = True,
        norm_eps: float = 1e-5,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(locals())
        self.size_by_expansion(num_heads if expand_ratio is None else None)
        self.shapes |= {"f": self.shapes["k"], "i": self.shapes["v"]}
        self.add_inputs("always", "q")
        self.add_inputs("never", "fi")
        self.add_convolutions()
        self.add_output("g_norm", wide=True, eps=1e-5)

    def mix(self, x: Tensor, state: MixerState, lower_bound: Tensor | None = None) -> Tensor:
        q, f, i = self.project(x, state)
        g, k = self.forget(f, lower_bound)
        return self.output(state.recur(GLA, q, k, i, g, state_v_first=True), x)
