"""Comba: Improving Bilinear RNNs with Closed-loop Control (Hu et al., 2025)."""

from typing import Any

import torch
from torch import Tensor

from fla.layers.base.linear import RAW_INPUTS, LinearMixer
from fla.ops.comba import COMBA
from fla.state.protocol import MixerState

__all__ = ["Comba"]


class Comba(LinearMixer):
    """A gated delta rule that probes before it decays, and corrects its query. The state is [N, value heads, K, V]."""

    no_weight_decay = ("A_log", "dt_bias", "D")

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 2,
        head_dim: int = 256,
        num_heads: int = 6,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_short_conv: bool = True,
        use_output_gate: bool = True,
        use_output_correction: bool = True,
        use_inner_decay: bool = True,
        correction_factor: float = 1.0,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())
        self.size_by_head()
        self.add_inputs("always")
        self.a_proj, self.b_proj = self.linear(self.num_v_heads), self.linear(self.num_v_heads)
        if use_inner_decay:
            self.add_parameter("decay", 1, self.num_heads)
        if use_output_correction:
            self.add_parameter("D", correction_factor, self.num_heads)
        self.add_decay(self.num_v_heads)
        self.add_convolutions()
        self.add_delta_output(use_output_gate, "sigmoid")

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        p = k * self.decay.sigmoid().to(k.dtype)[:, None] if self.use_inner_decay else k
        if self.use_output_correction:
            q = torch.addcmul(q, p, self.D.to(k.dtype)[:, None], value=-1)
        gates = {"g": self.a_proj(x), "beta": self.b_proj(x), "A_log": self.A_log, "dt_bias": self.dt_bias}
        return self.output(state.recur(COMBA, q, k, v, p, **gates, **RAW_INPUTS), x)
