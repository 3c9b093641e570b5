"""Forgetting Transformer: Softmax Attention with a Forget Gate (Lin, Nikishin, He and Courville, 2025)."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.attn import SoftmaxMixer
from fla.ops.attn import gated_rows
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["ForgettingAttention"]


class ForgettingAttention(SoftmaxMixer):
    """A forget gate for each head takes the place of rotary positions. The cache holds k, v and the log gate."""

    replayable = False

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 32,
        num_kv_heads: int | None = None,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        window_size: int | None = None,
        use_output_gate: bool = False,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(layer_idx)
        self.build_heads(hidden_size, num_heads, num_kv_heads, qkv_bias, window_size, norm="wide" if qk_norm else None)
        self.use_output_gate = use_output_gate
        self.f_proj = nn.Linear(hidden_size, self.num_heads)
        if use_output_gate:
            self.g_proj = nn.Linear(hidden_size, hidden_size, bias=False)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        steps = (k, v, F.logsigmoid(widen(self.f_proj(x))))
        o = state.attend_with(partial(gated_rows, window=self.window_size), (q,), steps, self.window_size).flatten(-2)
        return self.o_proj(o * self.g_proj(x).sigmoid() if self.use_output_gate else o)
