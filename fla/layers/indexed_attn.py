"""The sparse attention of Qwen4, in which a small indexer chooses the keys."""

from typing import Any

import torch
from torch import Tensor, nn

from fla.layers.attn import Attention
from fla.layers.base.mixer import whole_size
from fla.layers.base.plan import TensorParallelPlan
from fla.modules.zero_centered_norm import ZeroCenteredRMSNorm
from fla.ops.attn import gated_rows
from fla.ops.softmax import sparse
from fla.ops.softmax.attention import attention
from fla.ops.softmax.blockwise import Block, walk
from fla.ops.softmax.kv import KVView, Mask
from fla.ops.softmax.topk import best, block_means, chosen_keys
from fla.state.protocol import MixerState

__all__ = ["IndexedAttention"]


class IndexedAttention(Attention):
    """Gated attention in which a token sees its unfinished group of keys and the best of the finished ones.

    A group's score is the sum over the indexer's heads of relu(q . k), where k is the mean of the group's index keys,
    normalised and rotated to the group's first position. The choice has no gradient, so the indexer is not trained.
    `Attention` describes the other arguments.

    Args:
        norm_eps: Epsilon of the zero-centred norms on all queries and keys.
        index_heads: The indexer's query heads. They share one key.
        index_head_dim: Channels of each, at least `rotary_dim`.
        index_group_size: Consecutive keys that are chosen together.
        index_budget: Keys in the chosen groups. A multiple of `index_group_size`.
    """

    context_parallel = True

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 16,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        rope_theta: float = 10000.0,
        rotary_dim: int | None = None,
        rope_scaling: dict[str, Any] | None = None,
        norm_eps: float = 1e-6,
        index_heads: int = 4,
        index_head_dim: int = 256,
        index_group_size: int = 4,
        index_budget: int = 2048,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(
            hidden_size,
            num_heads,
            num_kv_heads,
            qk_norm=True,
            rope_theta=rope_theta,
            layer_idx=layer_idx,
            head_dim=head_dim,
            qk_norm_eps=norm_eps,
            rotary_dim=rotary_dim,
            rope_scaling=rope_scaling,
            use_output_gate=True,
            qk_norm_kind="zero_centered",
        )
        self.index_heads = whole_size("`index_heads`", index_heads)
        self.index_head_dim = whole_size("`index_head_dim`", index_head_dim)
        self.index_group_size = whole_size("`index_group_size`", index_group_size)
        self.chosen_groups = whole_size("`index_budget` / `index_group_size`", index_budget / index_group_size)
        if self.rotary is not None and self.rotary.dim > index_head_dim:
            raise ValueError(
                f"`index_head_dim` must cover the {self.rotary.dim} rotated channels, got {index_head_dim}"
            )
        self.index_proj = nn.Linear(hidden_size, (index_heads + 1) * index_head_dim, bias=False)
        self.index_q_norm = ZeroCenteredRMSNorm(index_head_dim, norm_eps)
        self.index_k_norm = ZeroCenteredRMSNorm(index_head_dim, norm_eps)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        with torch.no_grad():
            index_q, index_k = self.index_proj(x).unflatten(-1, (-1, self.index_head_dim)).tensor_split([-1], 2)
            index_q = self._rotated(self.index_q_norm(index_q), state.positions(x))
        if sparse.supports(q, k, v, index_q, index_k):
            o = self._attend_on_kernels(q, index_q, state.kv_view((k, v, index_k), follows_longest=True))
        else:
            o = state.attend_with(self._attend_to_chosen, (q, index_q), (k, v, index_k))
        assert self.g_proj is not None
        return self.o_proj(o.flatten(-2) * self.g_proj(x).sigmoid())

    def tp_plan(self) -> TensorParallelPlan | None:
        plan = super().tp_plan()  # every rank makes the same choice of keys
        return plan and plan.extended(replicated=["index_proj", "index_q_norm", "index_k_norm"])

    def _rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        return x if self.rotary is None else self.rotary.rotate(x, x, positions)[0]

    @torch.no_grad()
    def _group_keys(self, means: Tensor, starts: Tensor, dtype: torch.dtype) -> Tensor:
        """From the mean index keys [N, groups, 1, ·], and the groups' first positions."""
        return self._rotated(self.index_k_norm(means.to(dtype)), starts)

    def _attend_on_kernels(self, q: Tensor, index_q: Tensor, view: KVView) -> Tensor:
        kv, size, scale = view.kv, self.index_group_size, self.head_dim**-0.5
        if sparse.key_tokens(kv) // size <= self.chosen_groups:
            return attention(q, kv, Mask(), cu_seqlens=view.cu_seqlens)
        means = sparse.block_means(view.extras[0], kv, size)
        group_keys = self._group_keys(means, sparse.block_starts(kv, size), index_q.dtype)
        choice = sparse.choose_by_indexer(
            index_q, group_keys, None, view, size, self.chosen_groups, scale, adds_incomplete=True
        )
        return sparse.attend_to_blocks(q, view, choice, size, scale)

    def _attend_to_chosen(
        self, q: Tensor, index_q: Tensor, k: Tensor, v: Tensor, index_k: Tensor, first: Tensor | None = None
    ) -> Tensor:
        size = self.index_group_size
        if k.shape[1] // size <= self.chosen_groups:
            return gated_rows(q, k, v, None, first)
        groups = torch.arange(k.shape[1] // size, device=k.device)
        means = block_means(index_k, first, size).transpose(1, 2)
        group_keys = self._group_keys(means, size * groups[None], index_k.dtype).transpose(1, 2)

        def formula(block: Block, q: Tensor, index_q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            scores = block.scores(index_q, group_keys).relu().sum(1, keepdim=True)
            finished = (block.positions(block.queries)[..., None].clamp_min(0) + 1) // size
            earlier = best(scores, groups < finished, self.chosen_groups)
            chosen = torch.cat([earlier, finished.expand(*earlier.shape[:3], 1)], -1)
            return block.attend(q, k, v, chosen_keys(block, chosen, size))

        return walk(formula, (q, index_q), (k, v), first)
