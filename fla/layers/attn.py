"""Causal softmax attention with rotary positions."""

import math
from typing import Any

from torch import Tensor, nn

from fla.layers.base.plan import TensorParallelPlan
from fla.layers.base.softmax import SoftmaxMixer
from fla.modules.norm import RMSNorm
from fla.modules.rotary import RotaryEmbedding
from fla.modules.scaled_rotary import ScaledRotaryEmbedding
from fla.modules.zero_centered_norm import ZeroCenteredRMSNorm
from fla.state.protocol import MixerState

__all__ = ["Attention"]
_QK_NORMS = {"head": RMSNorm, "zero_centered": ZeroCenteredRMSNorm, "all_heads": RMSNorm}


class Attention(SoftmaxMixer):
    """Causal softmax attention with rotary positions, grouped queries and an optional sliding window.

    `SoftmaxMixer` describes the shared arguments.

    Args:
        qk_norm_eps: Epsilon of the norms of `qk_norm`.
        rotary_dim: Leading channels of each head that are rotated: all by default, and none with 0.
        rope_scaling: Scales the rotary frequencies, as the config field of that name does in transformers.
        qk_norm_kind: With `qk_norm`: "head" normalises each head, "zero_centered" does so with a factor of 1 + weight,
            and "all_heads" normalises the whole projection at once.
        softmax_scale: The factor on the scores, by default 1 / sqrt(head_dim).
        o_bias: Whether the output projection has a bias.
    """

    context_parallel = True

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 32,
        num_kv_heads: int | None = None,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        window_size: int | None = None,
        rope_theta: float = 10000.0,
        max_position_embeddings: int | None = None,
        layer_idx: int | None = None,
        *,
        head_dim: int | None = None,
        qk_norm_eps: float = 1e-5,
        rotary_dim: int | None = None,
        rope_scaling: dict[str, Any] | None = None,
        use_output_gate: bool = False,
        qk_norm_kind: str = "head",
        softmax_scale: float | None = None,
        o_bias: bool = False,
    ) -> None:
        super().__init__(
            hidden_size, num_heads, num_kv_heads, layer_idx, head_dim=head_dim, window_size=window_size, qk_norm=qk_norm
        )
        self.max_position_embeddings = max_position_embeddings
        if not (0 < rope_theta < math.inf and qk_norm_eps >= 0):
            raise ValueError(f"`rope_theta` and `qk_norm_eps` must be positive, got {rope_theta} and {qk_norm_eps}")
        if qk_norm_kind not in (_QK_NORMS if qk_norm else ("head",)):
            raise ValueError(f"`qk_norm_kind` needs `qk_norm` and one of {list(_QK_NORMS)}, got {qk_norm_kind!r}")
        if softmax_scale is not None and not 0 < softmax_scale < math.inf:
            raise ValueError(f"`softmax_scale` must be positive, got {softmax_scale}")
        self.norm_spans_heads = qk_norm_kind == "all_heads"
        self.query_scale = 1.0 if softmax_scale is None else softmax_scale * math.sqrt(self.head_dim)
        rotated = self.head_dim if rotary_dim is None else rotary_dim
        if not 0 <= rotated <= self.head_dim or rotated % 2:
            raise ValueError(
                f"`rotary_dim` must be even and at most the head's {self.head_dim} channels, got {rotated}"
            )

        self.q_proj = nn.Linear(hidden_size, self.q_dim, bias=qkv_bias)
        self.k_proj = nn.Linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.v_proj = nn.Linear(hidden_size, self.kv_dim, bias=qkv_bias)
        self.o_proj = nn.Linear(self.q_dim, hidden_size, bias=o_bias)
        if qk_norm:
            norm = _QK_NORMS[qk_norm_kind]
            self.q_norm = norm(self.q_dim if self.norm_spans_heads else self.head_dim, eps=qk_norm_eps)
            self.k_norm = norm(self.kv_dim if self.norm_spans_heads else self.head_dim, eps=qk_norm_eps)
        if rotated and rope_scaling:
            self.rotary = ScaledRotaryEmbedding(rotated, rope_theta, rope_scaling)
        elif rotated:
            self.rotary = RotaryEmbedding(rotated, rope_theta)
        self.g_proj = nn.Linear(hidden_size, self.q_dim, bias=False) if use_output_gate else None

    def split_heads(self, x: Tensor, norm: nn.Module | None = None) -> Tensor:
        if norm is not None and self.norm_spans_heads:
            x, norm = norm(x), None
        return super().split_heads(x, norm)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        if self.query_scale != 1:
            q = q * self.query_scale
        o = state.attend(q, k, v, self.window_size).flatten(-2)
        return self.o_proj(o if self.g_proj is None else o * self.g_proj(x).sigmoid())

    def tp_plan(self) -> TensorParallelPlan | None:
        norms = ["q_norm", "k_norm"]
        return TensorParallelPlan(
            counts=["num_heads", "num_kv_heads"],
            by_head=["q_proj", "k_proj", "v_proj", "g_proj"],
            output="o_proj",
            replicated=[] if self.norm_spans_heads else norms,
            norms_over_heads=norms if self.norm_spans_heads else [],
        )
