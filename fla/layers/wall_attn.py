"""Wall attention (Pai et al., 2026): softmax attention in which each channel of a key decays at a rate of its own."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.attn import SoftmaxMixer
from fla.modules import init
from fla.ops.wall_attn import wall_rows
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["WallAttention"]


class WallAttention(SoftmaxMixer):
    """The decays take the place of rotary positions. The cache holds k, v and the log gates, as they came."""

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
        use_scalar_gate: bool = False,
        gate_init_bias: float = 8.0,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(layer_idx)
        self.build_heads(hidden_size, num_heads, num_kv_heads, qkv_bias, window_size, norm="wide" if qk_norm else None)
        self.use_output_gate, self.use_scalar_gate = use_output_gate, use_scalar_gate
        nearly_open = partial(init.fill, values=gate_init_bias)
        self.g_proj = init.starts_as(nn.Linear(hidden_size, hidden_size), bias=nearly_open)
        if use_scalar_gate:
            self.gs_proj = init.starts_as(nn.Linear(hidden_size, self.num_heads), bias=nearly_open)
        if use_output_gate:
            self.o_gate_proj = nn.Linear(hidden_size, hidden_size, bias=False)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        g = F.logsigmoid(widen(self.split_heads(self.g_proj(x))))
        g_scalar = F.logsigmoid(widen(self.gs_proj(x))) if self.use_scalar_gate else None
        rows = partial(wall_rows, window=self.window_size)
        o = state.attend_with(rows, (q,), (k, v, g, g_scalar), self.window_size).flatten(-2)
        return self.o_proj(o * self.o_gate_proj(x).sigmoid() if self.use_output_gate else o)
