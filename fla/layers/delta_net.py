"""Parallelizing Linear Transformers with the Delta Rule over Sequence Length (Yang et al., 2024)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fla.layers.base.linear import LinearMixer
from fla.modules.feature_map import named_feature_map
from fla.ops.delta_rule import DELTA_RULE
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["DeltaNet"]


class DeltaMixer(LinearMixer):
    """Has a choice of activation and norm for q and k. `d_model` is another name for `hidden_size`."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(arguments | ({} if arguments["d_model"] is None else {"hidden_size": arguments["d_model"]}))
        self.check_choice("qk_activation", ("silu", "relu", "elu", "identity"))
        self.check_choice("qk_norm", ("l2", "sum"))

    def add_qkv(self) -> None:
        fused = self.qk_activation == "silu"
        self.add_inputs("always" if fused else "never", "qk")
        self.add_inputs("always", "v")
        self.feature_map = None if fused else named_feature_map(self.qk_activation, self.head_k_dim)

    def project(self, x: Tensor, state: MixerState) -> list[Tensor]:
        """The norm "l2" is left to the op."""
        q, k, v = super().project(x, state)
        if self.feature_map is not None:
            q, k = self.feature_map(q), self.feature_map(k)
        if self.qk_norm == "sum":
            q, k = (F.normalize(widen(y), 1, -1, 1e-6).to(y.dtype) for y in (q, k))
        return [q, k, v]


class DeltaNet(DeltaMixer):
    """The delta rule with no decay. The state is [N, H, K, V]."""

    def __init__(
        self,
        mode: str = "chunk",
        d_model: int | None = None,
        hidden_size: int = 1024,
        expand_k: float = 1.0,
        expand_v: float = 1.0,
        num_heads: int = 4,
        use_beta: bool = True,
        use_gate: bool = False,
        use_short_conv: bool = True,
        conv_size: int = 4,
        conv_bias: bool = False,
        allow_neg_eigval: bool = False,
        layer_idx: int | None = None,
        qk_activation: str = "silu",
        qk_norm: str = "l2",
        norm_eps: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())
        self.size_by_ratio()
        self.add_qkv()
        if use_beta:
            self.b_proj = self.linear(self.num_heads)
        self.add_convolutions()
        self.add_delta_output(use_gate)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        beta = self.b_proj(x) if self.use_beta else v.new_full(v.shape[:3], 2 if self.allow_neg_eigval else 1)
        o = state.recur(
            DELTA_RULE,
            q,
            k,
            v,
            beta,
            use_qk_l2norm_in_kernel=self.qk_norm == "l2",
            use_beta_sigmoid_in_kernel=self.use_beta,
            allow_neg_eigval=self.use_beta and self.allow_neg_eigval,
        )
        return self.output(o, x)
