"""KDA whose write key is scaled by a running estimate of each channel's curvature."""

from typing import Any

from torch import Tensor

from fla.layers.base.linear import repeat_heads
from fla.layers.kda import ChannelDecayMixer
from fla.layers.precond_gated_deltanet import Preconditioned
from fla.modules import init
from fla.ops.precond_kda import PRECOND_KDA
from fla.state.protocol import MixerState

__all__ = ["PrecondKDA"]


class PrecondKDA(Preconditioned, ChannelDecayMixer):
    """The state is the memory [N, value heads, K, V] and the curvature [N, value heads, K]."""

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
        squash_x: float = 1.5,
        squash_eps: float = 1e-6,
        log_atk_scale_init: float = -0.2,
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())
        init.starts_as(self, dt_bias=Tensor.zero_)
        self.a_proj, self.b_proj = self.linear(self.num_v_heads), self.linear(self.num_heads)
        self.add_preconditioner(self.num_v_heads, lowest_rate=1)
        self.add_low_rank_output()

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        (beta,) = repeat_heads(self.num_v_heads, self.b_proj(x))
        gates = self.raw_decay(x) | self.preconditioner(x, self.a_proj)
        return self.output(state.recur(PRECOND_KDA, *self.project(x, state), beta=beta, **gates), x)
