"""Understanding Transformer from the Perspective of Associative Memory (Zhong, Xu, Ao and Shi, 2025)."""

from torch import Tensor, nn

from fla.layers.attn import SoftmaxMixer
from fla.ops.deltaformer import corrected_values
from fla.state.protocol import MixerState

__all__ = ["DeltaFormerAttention"]


class DeltaFormerAttention(SoftmaxMixer):
    """Attention to values less what the earlier ones predict. The cache holds k and, for every head, those values."""

    replayable = False

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 32,
        num_kv_heads: int | None = None,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        rope_theta: float = 10000.0,
        max_position_embeddings: int | None = None,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(layer_idx)
        sizes = (hidden_size, num_heads, num_kv_heads, qkv_bias)
        self.build_heads(*sizes, rope_theta=rope_theta, norm="head" if qk_norm else None)
        self.b_proj = nn.Linear(hidden_size, self.num_heads)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        v = v.repeat_interleave(self.num_heads // self.num_kv_heads, 2)
        u = state.attend_with(corrected_values, (q, self.b_proj(x)), (k, v), append=False)
        return self.o_proj(state.attend(q, k, u.to(v.dtype)).flatten(-2))
