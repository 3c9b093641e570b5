"""Log-Linear Attention (Guo et al., 2025)."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from fla.layers.base.plan import TensorParallelPlan
from fla.layers.mamba import count_decays
from fla.layers.mamba2 import Mamba2
from fla.modules import init
from fla.ops.log_linear_attn import LOG_LINEAR_ATTN
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["LogLinearMamba2"]


class LogLinearMamba2(Mamba2):
    """Mamba-2 with a state for each power-of-two range of distances, and a data-dependent weight for each of them.

    Its 15 levels reach 16,384 tokens. `Mamba2` describes the arguments.
    """

    levels = 15
    context_parallel = False

    def __init__(
        self,
        num_heads: int,
        head_dim: int = 64,
        hidden_size: int = 2048,
        state_size: int = 128,
        expand: float = 2,
        n_groups: int = 1,
        conv_kernel: int = 4,
        conv_init: float | None = None,
        use_conv_bias: bool = False,
        hidden_act: str = "silu",
        rmsnorm: bool = True,
        D_has_hdim: bool = False,
        norm_before_gate: bool = False,
        chunk_size: int = 64,
        dt_limit: Sequence[float] = (0.0, math.inf),
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        use_bias: bool = True,
        norm_eps: float = 1e-5,
        layer_idx: int | None = None,
        backend: str = "cuda",
    ) -> None:
        super().__init__(
            num_heads,
            head_dim,
            hidden_size,
            state_size,
            expand,
            n_groups,
            conv_kernel,
            conv_init,
            use_conv_bias,
            hidden_act,
            D_has_hdim=D_has_hdim,
            rmsnorm=rmsnorm,
            norm_before_gate=norm_before_gate,
            dt_min=dt_min,
            dt_max=dt_max,
            dt_init_floor=dt_init_floor,
            dt_limit=dt_limit,
            use_bias=use_bias,
            norm_eps=norm_eps,
            layer_idx=layer_idx,
        )

    @property
    def longest_sequence(self) -> int:  # type: ignore[override]
        return 2 ** (self.levels - 1)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        count_decays(self.A_log)
        init.fill(self.L, 1)

    def scan(self, state: MixerState, q: Tensor, k: Tensor, v: Tensor, g: Tensor, levels: Tensor) -> Tensor:
        level_scales = F.softplus(self.L * widen(levels).unflatten(-1, (self.num_heads, self.levels)))
        return state.recur(LOG_LINEAR_ATTN, q, k, v, g, level_scales)

    def tp_plan(self) -> TensorParallelPlan | None:
        return None
