"""Preconditioned DeltaNet (Tumma, Loo and Rus, 2026): the write key is scaled by each channel's running curvature."""

from typing import Any

from torch import Tensor, nn

from fla.layers.base.linear import RAW_INPUTS, LinearMixer, log_decay
from fla.ops.precond_gated_delta_rule import PRECOND_GATED_DELTA_RULE
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["PrecondGatedDeltaNet"]


class Preconditioned(LinearMixer):
    """Has the gates of the preconditioner, which scales each key channel by at most `squash_x` either way."""

    no_weight_decay = ("A_log", "dt_bias", "A_log_atk", "dt_bias_atk", "log_atk_scale")

    def add_preconditioner(self, heads: int, lowest_rate: float) -> None:
        self.b_atk_proj = self.linear(heads)
        self.add_decay(heads, lowest_rate=lowest_rate, suffix="_atk")
        self.add_parameter("log_atk_scale", self.log_atk_scale_init, heads)

    def preconditioner(self, x: Tensor, decay_proj: nn.Module) -> dict[str, Any]:
        """The op's keywords, but for those of the memory's decay."""
        return {
            "g_atk": log_decay(decay_proj(x), self.A_log_atk, self.dt_bias_atk),
            "x": self.squash_x,
            "beta_atk": widen(self.b_atk_proj(x)).sigmoid(),
            "eps": self.squash_eps,
            "log_atk_scale": self.log_atk_scale,
            "allow_neg_eigval": self.allow_neg_eigval,
            **RAW_INPUTS,
        }


class PrecondGatedDeltaNet(Preconditioned):
    """The state is the memory [N, value heads, K, V] and the curvature [N, H, K]."""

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
        squash_x: float = 1.5,
        squash_eps: float = 1e-6,
        log_atk_scale_init: float = -0.2,
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())
        self.size_by_head()
        self.add_inputs("always")
        self.a_proj, self.b_proj = self.linear(self.num_v_heads), self.linear(self.num_v_heads)
        self.add_decay(self.num_v_heads)
        self.a_atk_proj = self.linear(self.num_heads)
        self.add_preconditioner(self.num_heads, lowest_rate=0)
        self.add_convolutions()
        self.add_delta_output(use_gate)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        o = state.recur(
            PRECOND_GATED_DELTA_RULE,
            *self.project(x, state),
            self.a_proj(x),
            self.b_proj(x),
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            **self.preconditioner(x, self.a_atk_proj),
        )
        return self.output(o, x)
