"""DeltaProduct: Improving State-Tracking in Linear RNNs via Householder Products (Siems et al., 2025)."""

from typing import Any

from torch import Tensor

from fla.layers.base.linear import LinearMixer, log_decay
from fla.ops.gated_delta_product import GATED_DELTA_PRODUCT
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["GatedDeltaProduct"]


class GatedDeltaProduct(LinearMixer):
    """`num_householder` steps of the delta rule for each token. The state is [N, value heads, K, V]."""

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 2,
        head_dim: int = 256,
        num_heads: int = 6,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_output_gate: bool = True,
        use_short_conv: bool = True,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        use_forget_gate: bool = True,
        allow_neg_eigval: bool = True,
        num_householder: int = 2,
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())
        self.check_sizes("num_householder")
        self.size_by_head()
        self.shapes |= {name: (self.num_householder, *self.shapes[name]) for name in "kv"}
        self.add_inputs("always")
        self.b_proj = self.linear(self.num_householder * self.num_v_heads)
        if use_forget_gate:
            self.a_proj = self.linear(self.num_v_heads)
            self.add_decay(self.num_v_heads)
        self.add_convolutions()
        self.add_delta_output(use_output_gate)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        g = log_decay(self.a_proj(x), self.A_log, self.dt_bias) if self.use_forget_gate else None
        beta = widen(self.b_proj(x)).sigmoid().unflatten(-1, self.shapes["v"][:2])
        beta = 2 * beta if self.allow_neg_eigval else beta
        o = state.recur(GATED_DELTA_PRODUCT, *self.project(x, state), g, beta, use_qk_l2norm_in_kernel=True)
        return self.output(o, x)
