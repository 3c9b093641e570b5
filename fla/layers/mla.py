"""Multi-head latent attention, from DeepSeek-V2 (DeepSeek-AI, 2024)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fla.layers.base.mixer import whole_size
from fla.layers.base.plan import TensorParallelPlan
from fla.layers.base.softmax import SoftmaxMixer
from fla.modules.norm import RMSNorm
from fla.modules.rotary import RotaryEmbedding
from fla.ops.softmax.attention import attention
from fla.ops.softmax.kv import KVView, Mask, PackedKV, PagedKV
from fla.ops.softmax.triton_backend import takes_widths
from fla.state.protocol import MixerState
from fla.utils.modules import is_plain
from fla.utils.token_updates import TokenUpdate, token_updates

__all__ = ["MultiheadLatentAttention"]

# Up to this many queries for each sequence, attending to the wide latent costs less than expanding the history.
_FEW_QUERIES = 64


class MultiheadLatentAttention(SoftmaxMixer):
    """Softmax attention with low-rank projections, in which all heads share the rotated part of the key.

    The KV cache holds one tensor: each token's normalised latent, followed by its rotated key. Decoding attends to it
    directly, with the last matrix of `kv_proj` folded into the queries and the output. A cache holds the expanded keys
    and values instead if it already did, or if `kv_proj` had adapters, hooks or quantised weights when it was started.
    `SoftmaxMixer` describes the shared arguments.

    Args:
        q_lora_rank: Rank of the query projection, or None for a full one.
        kv_lora_rank: Rank of the key and value projection.
        qk_rope_head_dim: Rotated channels of each query and key head.
        qk_nope_head_dim: Their other channels.
        qk_head_dim: The sum of those two, or None.
        v_head_dim: Channels of each value head.
        rope_scaling: Multiplies the scores by (1 + 0.1 `mscale_all_dim` ln `factor`)^2. It changes no frequency.
        use_rope: If false, nothing is rotated and the layer has no positions.
        latent_norm_eps: Epsilon of the norms inside the low-rank projections.
    """

    context_parallel = True

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 16,
        q_lora_rank: int | None = 1536,
        qk_rope_head_dim: int = 64,
        kv_lora_rank: int = 512,
        v_head_dim: int = 128,
        qk_nope_head_dim: int = 128,
        qk_head_dim: int | None = 192,
        window_size: int | None = None,
        rope_theta: float = 10000.0,
        max_position_embeddings: int | None = None,
        rope_scaling: dict | None = None,
        layer_idx: int | None = None,
        *,
        use_rope: bool = True,
        latent_norm_eps: float = 1e-5,
    ) -> None:
        head_dim = qk_nope_head_dim + qk_rope_head_dim
        super().__init__(hidden_size, num_heads, None, layer_idx, head_dim=head_dim, window_size=window_size)
        for name, size in {"q_lora_rank": q_lora_rank, "kv_lora_rank": kv_lora_rank, "v_head_dim": v_head_dim}.items():
            whole_size(f"`{name}`", 1 if size is None else size)
        if qk_head_dim not in (None, head_dim):
            raise ValueError(f"`qk_head_dim` must be None or the sum of its two parts, {head_dim}")
        self.qk_nope_head_dim, self.qk_rope_head_dim = qk_nope_head_dim, qk_rope_head_dim
        self.qk_head_dim, self.v_head_dim, self.kv_lora_rank = head_dim, v_head_dim, kv_lora_rank
        self.max_position_embeddings, self.score_factor = max_position_embeddings, score_factor(rope_scaling)

        self.q_proj = _projection(hidden_size, q_lora_rank, num_heads * self.qk_head_dim, latent_norm_eps)
        self.k_rope = nn.Linear(hidden_size, qk_rope_head_dim, bias=False)
        self.kv_proj: Any = _projection(
            hidden_size, kv_lora_rank, num_heads * (qk_nope_head_dim + v_head_dim), latent_norm_eps
        )
        self.o_proj = nn.Linear(num_heads * v_head_dim, hidden_size, bias=False)
        self.rotary = RotaryEmbedding(qk_rope_head_dim, rope_theta) if use_rope else None

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        cut = [self.qk_nope_head_dim]
        q, q_rope = self.q_proj(x).unflatten(-1, (self.num_heads, -1)).tensor_split(cut, -1)
        k_rope = self.k_rope(x)[:, :, None]
        if self.rotary is not None:
            q_rope, k_rope = self.rotary.rotate(q_rope, k_rope, state.positions(x))
        q = torch.cat([q, q_rope], -1)
        if self.score_factor != 1:
            q = q * self.score_factor
        if state.kv_entries == 1 or (state.kv_entries == 0 and self._can_fold()):
            o = self._attend_to_latent(q, x, k_rope, state)
        else:
            o = state.attend(q, *self._split(self.kv_proj(x), k_rope), self.window_size)
        return self.o_proj(o.flatten(-2))

    def _can_fold(self) -> bool:
        return is_plain(self.kv_proj, nn.Sequential) and is_plain(self.kv_proj[2]) and self.kv_proj[2].bias is None

    def _split(self, expanded: Tensor, k_rope: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values, from the output of `kv_proj` and the rotated key [B, T, 1, ·]."""
        k, v = expanded.unflatten(-1, (self.num_heads, -1)).tensor_split([self.qk_nope_head_dim], -1)
        return torch.cat([k, k_rope.expand(-1, -1, self.num_heads, -1)], -1), v.contiguous()

    def _attend_to_latent(self, q: Tensor, x: Tensor, k_rope: Tensor, state: MixerState) -> Tensor:
        down, norm, up = self.kv_proj
        compressed = norm(down(x))[:, :, None]
        latent, rank = torch.cat([compressed, k_rope], -1).to(q.dtype), compressed.shape[3]
        may_copy_history = state.batch.cu_seqlens is not None or not takes_widths(latent, rank)
        view = state.kv_view((latent, None), self.window_size, follows_longest=may_copy_history)
        kv = view.kv
        updates = None if kv.keys is latent else token_updates(up)  # None if there is no history, or no way to fold
        # An update belongs to a query's token, so it cannot be applied to a history.
        if updates is not None and (updates or q.shape[0] * q.shape[1] <= _FEW_QUERIES * state.batch.sequences):
            return self._attend_folded(q, view, up.weight, updates)
        if isinstance(kv, PagedKV):
            keys, cu_keys = kv.packed_keys()
            view = KVView(PackedKV(keys, keys, cu_keys), (), state.batch.cu_seqlens_on(q.device))
        compressed, k_rope = view.kv.keys.tensor_split([rank], -1)
        k, v = self._split(up(compressed[:, :, 0]), k_rope)
        queries = q if view.cu_seqlens is None else q.flatten(0, 1)[None]
        o = attention(
            queries, view.kv._replace(keys=k, values=v), Mask(window=self.window_size), cu_seqlens=view.cu_seqlens
        )
        return o.reshape(*q.shape[:3], self.v_head_dim)

    def _attend_folded(self, q: Tensor, view: KVView, weight: Tensor, updates: list[TokenUpdate]) -> Tensor:
        """q . (W c) is (W^T q) . c, and an average of W c is W times that of c. So all heads read the latent c."""
        q_nope, q_rope = q.flatten(0, 1).tensor_split([self.qk_nope_head_dim], -1)
        to_keys, to_values = self._by_head(weight)
        folded = torch.einsum("thn,hnc->thc", q_nope, to_keys)
        for down, up, is_active in updates:
            low = torch.einsum("thn,hnr->thr", q_nope.to(up.dtype), self._by_head(up.T)[0])
            folded = folded + low.where(is_active[:, None], 0) @ down
        queries = torch.cat([folded.to(q.dtype), q_rope], -1).unflatten(0, q.shape[:2])
        kv, mask = view.kv._replace(values=view.kv.keys[..., : weight.shape[1]]), Mask(window=self.window_size)
        average = attention(queries, kv, mask, scale=self.qk_head_dim**-0.5, cu_seqlens=view.cu_seqlens).flatten(0, 1)
        o = torch.einsum("thc,hvc->thv", average, to_values)
        for down, up, is_active in updates:
            low = (average.to(down.dtype) @ down.T).where(is_active[:, None], 0)
            o = o + torch.einsum("thr,hvr->thv", low, self._by_head(up.T)[1])
        return o.to(q.dtype).unflatten(0, q.shape[:2])

    def _by_head(self, weight: Tensor) -> tuple[Tensor, ...]:
        """The rows of a matrix with the outputs of `kv_proj`, as [H, key channels, ·] and [H, value channels, ·]."""
        return weight.unflatten(0, (self.num_heads, -1)).tensor_split([self.qk_nope_head_dim], 1)

    def tp_plan(self) -> TensorParallelPlan:
        return TensorParallelPlan(
            counts=["num_heads", "num_kv_heads"],
            by_head=["q_proj", "q_proj.2", "kv_proj", "kv_proj.2"],
            output="o_proj",
            replicated=["q_proj.0", "q_proj.1", "kv_proj.0", "kv_proj.1", "k_rope"],
        )


def score_factor(rope_scaling: dict | None) -> float:
    given = rope_scaling or {}
    if given.get("rope_type", given.get("type", "default")) == "default":
        return 1.0
    return (1 + 0.1 * (given.get("mscale_all_dim") or 0) * math.log(max(given.get("factor") or 1, 1))) ** 2


def _projection(inputs: int, rank: int | None, outputs: int, eps: float) -> nn.Module:
    if rank is None:
        return nn.Linear(inputs, outputs, bias=False)
    return nn.Sequential(
        nn.Linear(inputs, rank, bias=False), RMSNorm(rank, eps=eps), nn.Linear(rank, outputs, bias=False)
    )
