"""MesaNet: Sequence Modeling by Locally Optimal Test-Time Training (von Oswald et al., 2025)."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fla.layers.base.linear import LinearMixer, warn_ignored
from fla.ops.mesa_net import MESA_NET
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["MesaNet"]


class MesaNet(LinearMixer):
    """Each token reads a ridge regression of the values on the keys. The state is (C, S), both [N, H, K, K].

    q and k always have convolutions, as every checkpoint does: `use_short_conv` has no effect.
    """

    no_weight_decay = ("lambda_params",)

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 16,
        head_dim: int = 128,
        mode: str = "chunk",
        use_output_gate: bool = False,
        use_short_conv: bool = True,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        lambda_lower_bound: float = 0.25,
        max_cg_step_training: int = 30,
        max_cg_step_decoding: int = 30,
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())
        if not 0 <= lambda_lower_bound < 1:
            raise ValueError(f"`lambda_lower_bound` must lie in [0, 1), got {lambda_lower_bound}")
        warn_ignored(self, use_short_conv=True)
        self.use_short_conv, self.expand_v = True, 1
        self.size_by_head()
        self.add_inputs("always", "qk")
        self.v_proj = self.linear(self.value_dim)
        self.a_proj, self.b_proj = self.linear(self.num_heads, bias=True), self.linear(self.num_heads, bias=True)
        self.add_parameter("lambda_params", math.log(math.expm1(1 - lambda_lower_bound)), self.key_dim)
        self.add_convolutions()
        self.add_delta_output(use_output_gate)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        g, beta = F.logsigmoid(widen(self.a_proj(x))), widen(self.b_proj(x)).sigmoid()
        ridge = F.softplus(widen(self.lambda_params)).view(self.shapes["k"]) + self.lambda_lower_bound
        o = state.recur(
            MESA_NET,
            *self.project(x, state),
            self.v_proj(x).unflatten(-1, self.shapes["v"]),
            g,
            beta,
            lamb=ridge,
            max_CG_iteration=self.max_cg_step_training,
            decoding_iterations=self.max_cg_step_decoding,
        )
        return self.output(o, x)
