"""Simple Linear Attention Language Models Balance the Recall-Throughput Tradeoff (Arora et al., 2024)."""

from typing import Any

import torch
from torch import Tensor

from fla.layers.base.linear import LinearMixer
from fla.layers.base.mixer import whole_size
from fla.modules.feature_map import TaylorFeatureMap
from fla.ops.based import parallel_based
from fla.ops.linear_attn import chunk_linear_attn
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["BasedLinearAttention"]


class PolynomialAttention(LinearMixer):
    """Attention whose weights are a polynomial of q^T k. It has no cache, and returns its output alone."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(arguments)
        self.check_sizes("num_heads", "feature_dim")
        if self.num_key_value_heads != self.num_heads:
            raise ValueError(f"`num_key_value_heads` must equal `num_heads`, got {self.num_key_value_heads}")
        self.head_dim = whole_size("`hidden_size` // `num_heads`", self.hidden_size // self.num_heads)
        self.set_sizes(self.feature_dim, self.head_dim, self.num_heads)
        self.add_inputs("never")
        self.add_output(None)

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


class BasedLinearAttention(PolynomialAttention):
    """The weights are the exponential's Taylor series up to the square. `eps` counts only if it is not `causal`."""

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
        super().__init__(locals())
        self.check_choice("feature_name", ("taylor_exp",))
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
