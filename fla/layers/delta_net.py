"""Parallelizing Linear Transformers with the Delta Rule over Sequence Length (Yang et al., 2024)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape
from fla.layers.base.linear import QKV_PLAN, MultiHeadMixer, check_choice, gated_output, short_conv
from fla.layers.base.plan import TensorParallelPlan
from fla.modules.feature_map import named_feature_map
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.ops.delta_rule import DELTA_RULE
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["DeltaNet"]

QK_ACTIVATIONS = ("silu", "relu", "elu", "identity")


class DeltaMixer(MultiHeadMixer):
    """Base of the delta rules with a choice of activation and norm for q and k.

    Args:
        d_model: Another name for `hidden_size`, which it overrides.
        qk_activation: "silu", "relu", "elu" or "identity".
        qk_norm: "l2" scales q and k to unit length, and "sum" to a unit sum of absolute values.
        use_beta: Whether each token predicts the strength beta of its update.
    """

    qk_norm: str
    feature_map: nn.Module | None  # None stands for SiLU, which the convolutions apply

    def project(self, x: Tensor, state: MixerState) -> list[Tensor]:
        """Returns q, k and v after their activations. The op applies the norm "l2"."""
        q, k, v = super().project(x, state)
        if not self.use_short_conv:
            v = F.silu(v)
        if self.feature_map is not None:
            q, k = self.feature_map(q), self.feature_map(k)
        elif not self.use_short_conv:
            q, k = F.silu(q), F.silu(k)
        if self.qk_norm == "sum":
            q, k = (F.normalize(widen(y), p=1, dim=-1, eps=1e-6).to(y.dtype) for y in (q, k))
        return [q, k, v]


class DeltaNet(DeltaMixer):
    """The delta rule with no decay: each token moves the state's value for the key k toward v.

        S <- S + beta k (v - S^T k)^T;    o = S^T q / sqrt(K)

    The state is [N, H, K, V]. `DeltaMixer` and `LinearMixer` describe the arguments.
    """

    context_parallel = True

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
        hidden_size = hidden_size if d_model is None else d_model
        heads = HeadShape.from_hidden_size(hidden_size, num_heads, expand_k, expand_v)
        super().__init__(hidden_size, heads, layer_idx, mode, kwargs)
        self.d_model, self.expand_k, self.expand_v, self.num_kv_heads = d_model, expand_k, expand_v, heads.num_kv_heads
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.use_beta, self.allow_neg_eigval = use_beta, allow_neg_eigval
        self.use_gate, self.norm_eps = use_gate, norm_eps
        self.qk_activation = check_choice("qk_activation", qk_activation, QK_ACTIVATIONS)
        self.qk_norm = check_choice("qk_norm", qk_norm, ("l2", "sum"))
        qk_silu = "silu" if qk_activation == "silu" else None

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        self.feature_map = None if qk_silu else named_feature_map(qk_activation, self.head_k_dim)
        if use_beta:
            self.b_proj = nn.Linear(self.hidden_size, self.num_heads, bias=False)
        if use_short_conv:
            self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias, activation=qk_silu)
            self.k_conv1d = short_conv(self.key_dim, conv_size, conv_bias, activation=qk_silu)
            self.v_conv1d = short_conv(self.value_dim, conv_size, conv_bias)
        if use_gate:
            self.g_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        self.o_norm = (FusedRMSNormGated if use_gate else RMSNorm)(self.head_v_dim, eps=norm_eps)
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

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

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        return gated_output(o, self.g_proj(x) if self.use_gate else None, self.o_norm, self.o_proj)

    def tp_plan(self) -> TensorParallelPlan:
        return QKV_PLAN.extended(counts=["num_kv_heads"], by_head=["b_proj", "g_proj"], replicated=["o_norm"])
