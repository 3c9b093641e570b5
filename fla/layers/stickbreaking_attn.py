"""Scaling Stick-Breaking Attention (Tan, Yang, Courville, Panda and Shen, 2024)."""

from torch import Tensor

from fla.layers.attn import SoftmaxMixer
from fla.ops.stickbreaking_attn import stick_rows
from fla.state.protocol import MixerState

__all__ = ["StickBreakingAttention"]


class StickBreakingAttention(SoftmaxMixer):
    """Newer keys take their share first, so it needs no positions. The cache holds k and v."""

    replayable = False

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 32,
        num_kv_heads: int | None = None,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        attend_current: bool = False,
        norm_eps: float = 1e-6,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(layer_idx)
        sizes = (hidden_size, num_heads, num_kv_heads, qkv_bias)
        self.build_heads(*sizes, norm="head" if qk_norm else None, norm_eps=norm_eps)
        self.attend_current = attend_current

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        rows = stick_rows(self.attend_current)
        o = state.attend_with(lambda *tensors, first: rows(*tensors, first=first)[0], (q,), (k, v))
        return self.o_proj(o.flatten(-2))
