"""Multi-head latent attention, from DeepSeek-V2 (DeepSeek-AI, 2024)."""

import math

import torch
from torch import Tensor, nn

from fla.layers.base.mixer import whole_size
from fla.layers.base.plan import TensorParallelPlan
from fla.layers.base.softmax import SoftmaxMixer
from fla.modules.norm import RMSNorm
from fla.modules.rotary import RotaryEmbedding
from fla.state.protocol import MixerState

__all__ = ["MultiheadLatentAttention"]


class MultiheadLatentAttention(SoftmaxMixer):
    """Softmax attention with low-rank projections, in which all heads share the rotated part of the key.

    The KV cache holds the expanded heads. `SoftmaxMixer` describes the shared arguments.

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
        self.qk_head_dim, self.v_head_dim = head_dim, v_head_dim
        self.max_position_embeddings, self.score_factor = max_position_embeddings, score_factor(rope_scaling)

        self.q_proj = _projection(hidden_size, q_lora_rank, num_heads * self.qk_head_dim, latent_norm_eps)
        self.k_rope = nn.Linear(hidden_size, qk_rope_head_dim, bias=False)
        self.kv_proj = _projection(
            hidden_size, kv_lora_rank, num_heads * (qk_nope_head_dim + v_head_dim), latent_norm_eps
        )
        self.o_proj = nn.Linear(num_heads * v_head_dim, hidden_size, bias=False)
        self.rotary = RotaryEmbedding(qk_rope_head_dim, rope_theta) if use_rope else None

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        cut = [self.qk_nope_head_dim]
        q, q_rope = self.q_proj(x).unflatten(-1, (self.num_heads, -1)).tensor_split(cut, -1)
        k, v = self.kv_proj(x).unflatten(-1, (self.num_heads, -1)).tensor_split(cut, -1)
        k_rope = self.k_rope(x)[:, :, None]
        if self.rotary is not None:
            q_rope, k_rope = self.rotary.rotate(q_rope, k_rope, state.positions(x))
        q, k = torch.cat([q, q_rope], -1), torch.cat([k, k_rope.expand_as(q_rope)], -1)
        if self.score_factor != 1:
            q = q * self.score_factor
        return self.o_proj(state.attend(q, k, v.contiguous(), self.window_size).flatten(-2))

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
