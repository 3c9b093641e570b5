"""BitNet b1.58. The Era of 1-bit LLMs: All Large Language Models are in 1.58 Bits (Ma et al., 2024)."""

from torch import Tensor

from fla.layers.attn import SoftmaxMixer
from fla.modules.fused_bitlinear import FusedBitLinear
from fla.state.protocol import MixerState

__all__ = ["BitAttention"]


class BitAttention(SoftmaxMixer):
    """`Attention` with quantised projections. Their norms have a fixed epsilon, so `norm_eps` has no effect."""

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
        super().__init__(layer_idx)
        self.max_position_embeddings = max_position_embeddings
        sizes = (hidden_size, num_heads, num_kv_heads, False, window_size)
        self.build_heads(*sizes, rope_theta=rope_theta, linear=FusedBitLinear)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        return self.o_proj(state.attend(*self.project(x, state), self.window_size).flatten(-2))
