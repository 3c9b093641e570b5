"""Kimi Linear: An Expressive, Efficient Attention Architecture (Kimi Team, 2025)."""

from typing import Any

from torch import Tensor

from fla.layers.base.linear import RAW_INPUTS, LinearMixer
from fla.modules import init
from fla.ops.kda import KDA
from fla.state.protocol import MixerState

__all__ = ["KimiDeltaAttention"]


class ChannelDecayMixer(LinearMixer):
    """Has KDA's decay: Mamba's for each key channel, or with a `lower_bound` that times a sigmoid."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(arguments)
        check_gate_bound(self.safe_gate, self.lower_bound)
        self.size_by_head()
        self.add_inputs("always")
        self.add_convolutions()
        self.f_proj = self.low_rank(self.head_v_dim, self.num_v_heads * self.head_k_dim)
        self.add_decay(self.num_v_heads, self.head_k_dim, lowest_rate=1)
        if self.safe_gate:
            init.starts_as(self, A_log=Tensor.zero_)

    def raw_decay(self, x: Tensor) -> dict[str, Any]:
        """The keywords from which an op computes the decay."""
        g = self.f_proj(x).unflatten(-1, (self.num_v_heads, self.head_k_dim))
        bound = {"safe_gate": self.safe_gate, "lower_bound": self.lower_bound}
        return {"g": g, "A_log": self.A_log, "dt_bias": self.dt_bias, **bound}


class KimiDeltaAttention(ChannelDecayMixer):
    """The gated delta rule with a decay for each key channel. The state is [N, value heads, V, K]."""

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 1,
        head_dim: int = 128,
        num_heads: int = 16,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        safe_gate: bool = False,
        lower_bound: float | None = None,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())
        self.b_proj = self.linear(self.num_v_heads)
        self.add_low_rank_output()

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        o = state.recur(
            KDA,
            *self.project(x, state),
            beta=self.b_proj(x),
            allow_neg_eigval=self.allow_neg_eigval,
            state_v_first=True,
            **self.raw_decay(x),
            **RAW_INPUTS,
        )
        return self.output(o, x)


def check_gate_bound(safe_gate: bool, lower_bound: float | None) -> None:
    if safe_gate and (lower_bound is None or lower_bound < -5):
        raise ValueError(f"`safe_gate` needs a `lower_bound` of at least -5, got {lower_bound}")
    if lower_bound is not None and not lower_bound < 0:
        raise ValueError(f"`lower_bound` is the log of a decay, so it must be negative, got {lower_bound}")
