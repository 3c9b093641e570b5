"""Gated Delta Networks: Improving Mamba2 with Delta Rule (Yang, Kautz and Hatamizadeh, 2024)."""

from typing import Any

from torch import Tensor

from fla.layers.base.linear import RAW_INPUTS, LinearMixer
from fla.ops.gated_delta_rule import GATED_DELTA_RULE
from fla.state.protocol import MixerState

__all__ = ["GatedDeltaNet"]


class GatedDeltaNet(LinearMixer):
    """The gated delta rule over `num_heads` key heads of `head_dim`, and value heads `expand_v` times as wide.

    The recurrent state is float32 [N, value heads, V, K].
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 2,
        head_dim: int = 256,
        num_heads: int = 6,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_gate: bool = True,
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        output_gate_activation: str = "swish",
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())
        self.check_choice("output_gate_activation", ("swish", "silu", "sigmoid"))
        self.size_by_head()
        self.add_inputs("always")
        self.a_proj, self.b_proj = self.linear(self.num_v_heads), self.linear(self.num_v_heads)
        self.add_decay(self.num_v_heads)
        self.add_convolutions()
        self.add_delta_output(use_gate, output_gate_activation)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        others = [self.a_proj, self.b_proj, *([self.g_proj] if self.use_gate else [])]
        q, k, v, g, beta, *gate = self.project_with(x, state, *others)
        o = state.recur(
            GATED_DELTA_RULE,
            q,
            k,
            v,
            g=g,
            beta=beta,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            allow_neg_eigval=self.allow_neg_eigval,
            state_v_first=True,
            **RAW_INPUTS,
        )
        return self.output(o, x, *gate)
