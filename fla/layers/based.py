"""Simple Linear Attention Language Models Balance the Recall-Throughput Tradeoff (Arora et al., 2024)."""

from typing import Any

import torch
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape
from fla.layers.base.linear import MultiHeadMixer, check_choice
from fla.layers.base.mixer import whole_size
from fla.modules.feature_map import TaylorFeatureMap
from fla.ops.based import parallel_based
from fla.ops.linear_attn import chunk_linear_attn
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["BasedLinearAttention"]


class PolynomialAttention(MultiHeadMixer):
    """Base of the layers whose attention weights are a polynomial of q^T k. They have no cache, and return one tensor.

    Args:
        feature_dim: K, the channels of each query and key before the polynomial's features are formed.
        num_key_value_heads: Must equal `num_heads`.
        causal: Whether a token sees only earlier ones. False allows no padding or packing.
    """

    feature_map: nn.Module
    o_proj: nn.Module

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:  # type: ignore[override]
        if kwargs.get("past_key_values") is not None:
            raise ValueError(f"`past_key_values` must be None: {type(self).__name__} has no cache")
        return super().forward(hidden_states, **kwargs)[0]

    def attend_both_ways(self, q: Tensor, k: Tensor, v: Tensor, state: MixerState, eps: float) -> Tensor:
        if state.batch.cu_seqlens is not None:
            raise ValueError("`causal=False` cannot be combined with padding or packed sequences")
        with torch.autocast(q.device.type, enabled=False):
            q, k = self.feature_map(widen(q)), self.feature_map(widen(k))
            sums = torch.einsum("bthf,bhfv->bthv", q, torch.einsum("bthf,bthv->bhfv", k, widen(v)))
        return (sums / ((q * k.sum(1, keepdim=True)).sum(-1, keepdim=True) + eps)).to(v.dtype)

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        return self.o_proj(o.flatten(2))


class BasedLinearAttention(PolynomialAttention):
    """Attention whose weights are 1 + c + c^2 / 2, the start of the Taylor series of exp(c), with c = q^T k / sqrt(K).

    `PolynomialAttention` and `LinearMixer` describe the shared arguments.

    Args:
        feature_name: Must be "taylor_exp".
        eps: Added to the sum of the weights, if the layer is not `causal`.
    """

    def __init__(
        self,
        hidden_size: int,
        feature_dim: int = 16,
        num_key_value_heads: int = 12,
        num_heads: int = 12,
        feature_name: str = "taylor_exp",
        eps: float = 1e-12,
        causal: bool = True,
        mode: str = "parallel",
    ) -> None:
        heads = polynomial_heads(hidden_size, feature_dim, num_heads, num_key_value_heads)
        super().__init__(hidden_size, heads, None, mode)
        self.feature_dim, self.head_dim = self.head_k_dim, self.head_v_dim
        self.num_key_value_heads, self.eps, self.causal = num_key_value_heads, eps, causal
        self.feature_name = check_choice("feature_name", feature_name, ("taylor_exp",))

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)
        self.feature_map = TaylorFeatureMap(self.feature_dim)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        if not self.causal:
            o = self.attend_both_ways(q, k, v, state, self.eps)
        elif self.mode == "parallel":  # the two ops differ in the epsilon of their denominators
            o = parallel_based(q, k, v, cu_seqlens=state.batch.cu_seqlens)
        else:
            o, _ = chunk_linear_attn(self.feature_map(q), self.feature_map(k), v, 1, cu_seqlens=state.batch.cu_seqlens)
        return self.output(o, x)


def polynomial_heads(hidden_size: int, feature_dim: int, num_heads: int, num_key_value_heads: int) -> HeadShape:
    hidden_size, heads = whole_size("`hidden_size`", hidden_size), whole_size("`num_heads`", num_heads)
    head_k_dim = whole_size("`feature_dim`", feature_dim)
    if num_key_value_heads != heads:
        raise ValueError(f"`num_key_value_heads` must equal `num_heads`, got {num_key_value_heads}")
    return HeadShape(heads, heads, heads, head_k_dim, whole_size("`hidden_size` // `num_heads`", hidden_size // heads))
