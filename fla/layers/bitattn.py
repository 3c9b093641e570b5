"""BitNet b1.58. The Era of 1-bit LLMs: All Large Language Models are in 1.58 Bits (Ma et al., 2024)."""

from torch import Tensor

from fla.layers.base.softmax import SoftmaxMixer, rotary_or_none
from fla.modules.fused_bitlinear import FusedBitLinear
from fla.state.protocol import MixerState

__all__ = ["BitAttention"]


class BitAttention(SoftmaxMixer):
    """`Attention` whose projections have ternary weights and 8-bit inputs.

    `SoftmaxMixer` describes the shared arguments.

    Args:
        norm_eps: Has no effect: the projections' norms have a fixed epsilon.
    """

    context_parallel = True

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 32,
        num_kv_heads: int | None = None,
        window_size: int | None = None,
        rope_theta: float = 10000.0,
        max_position_embeddings: int | None = None,
        norm_eps: float = 1e-5,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(hidden_size, num_heads, num_kv_heads, layer_idx, window_size=window_size)
        self.max_position_embeddings = max_position_embeddings

        self.q_proj = FusedBitLinear(hidden_size, self.q_dim, bias=False)
        self.k_proj = FusedBitLinear(hidden_size, self.kv_dim, bias=False)
        self.v_proj = FusedBitLinear(hidden_size, self.kv_dim, bias=False)
        self.o_proj = FusedBitLinear(self.q_dim, hidden_size, bias=False)
        self.rotary = rotary_or_none(self.head_dim, rope_theta)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        return self.o_proj(state.attend(q, k, v, self.window_size).flatten(-2))
