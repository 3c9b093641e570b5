"""CAT's compressor, which summarises each chunk, and its attention to those summaries."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from fla.layers.base.softmax import SoftmaxMixer, rotary_or_none
from fla.modules.mlp import GatedMLP
from fla.modules.norm import RMSNorm
from fla.ops.softmax.sdpa import attend_visible, fused
from fla.state.protocol import MixerState

_SLOTS_AT_ONCE = 1024


class CATCompressorLayer(GradientCheckpointingLayer, SoftmaxMixer):
    """A whole block with bidirectional attention. Checkpoints have its projections directly on it."""

    def __init__(self, config: Any) -> None:
        width = config.compressor_hidden_size
        SoftmaxMixer.__init__(self, width, config.compressor_num_heads, None, None)
        self.attn_norm, self.mlp_norm = RMSNorm(width, eps=config.norm_eps), RMSNorm(width, eps=config.norm_eps)
        self.q_proj = nn.Linear(width, self.q_dim, bias=config.qkv_bias)
        self.k_proj = nn.Linear(width, self.kv_dim, bias=config.qkv_bias)
        self.v_proj = nn.Linear(width, self.kv_dim, bias=config.qkv_bias)
        self.o_proj = nn.Linear(self.q_dim, width, bias=False)
        self.rotary = rotary_or_none(self.head_dim, config.rope_theta)
        self.mlp = GatedMLP(width, config.hidden_ratio, config.intermediate_size, config.hidden_act, config.fuse_swiglu)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        x = x + self.o_proj(fused(*self.project(self.attn_norm(x), state)).flatten(-2))
        return x + self.mlp(self.mlp_norm(x))


class CATCompressor(nn.Module):
    """A small bidirectional transformer that maps each chunk to one vector."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width, self.full_width = config.compressor_hidden_size, config.max_chunk_size * config.compressor_hidden_size
        self.wte = nn.Embedding(config.vocab_size, width, config.pad_token_id)
        self.pos_tokens = nn.Embedding(config.max_position_embeddings, width)
        self.adaptive_tokens = nn.Embedding(config.max_chunk_size + 1, width)
        self.layers = nn.ModuleList(CATCompressorLayer(config) for _ in range(config.compressor_num_layers))
        self.norm = RMSNorm(width, eps=config.norm_eps)
        self.proj_fx = nn.Linear(self.full_width, config.hidden_size, bias=False)

    def forward(self, chunks: Tensor, numbers: Tensor) -> Tensor:
        """Summarises `chunks` [G, C] as [G, D]. `numbers` [G, 1] says which chunk of its sequence each is."""
        size = self.adaptive_tokens(torch.full_like(numbers, chunks.shape[1]))
        x = torch.cat([size, self.pos_tokens(numbers), self.wte(chunks)], 1)
        for layer in self.layers:
            x = layer(x)[0]
        x = self.norm(x[:, 2:]).flatten(1)
        if (width := x.shape[1]) < self.full_width:
            # The weight is to be resampled linearly. Its transpose, applied to x, lets `proj_fx` be any module.
            twice = (2 * torch.arange(width, device=x.device) + 1) * self.full_width - width
            left, part = twice // (2 * width), (twice % (2 * width) / (2 * width)).to(x.dtype)
            wide = x.new_zeros(len(x), self.full_width).index_add(1, left, x * (1 - part))
            x = wide.index_add(1, left + 1, x * part)
        return self.proj_fx(x)


class CATAttention(SoftmaxMixer):
    """Causal attention to a token's own chunk and to the summaries of earlier chunks."""

    extra_inputs = ("first_groups",)

    def __init__(self, config: Any, layer_idx: int) -> None:
        super().__init__(config.hidden_size, config.num_heads, config.num_kv_heads, layer_idx, qk_norm=config.qk_norm)
        self.q_proj = nn.Linear(config.hidden_size, self.q_dim, bias=config.qkv_bias)
        self.k_proj = nn.Linear(config.hidden_size, self.kv_dim, bias=config.qkv_bias)
        self.v_proj = nn.Linear(config.hidden_size, self.kv_dim, bias=config.qkv_bias)
        self.o_proj = nn.Linear(self.q_dim, config.hidden_size, bias=False)
        if config.qk_norm:
            self.q_norm, self.k_norm = RMSNorm(self.head_dim), RMSNorm(self.head_dim)
        self.rotary = rotary_or_none(self.head_dim, config.rope_theta)

    def mix(self, x: Tensor, state: MixerState, first_groups: Tensor) -> Tensor:  # type: ignore[override]
        """Each row of x is a group. `first_groups` gives the row at which its sequence starts."""
        q, k, v = self.project(x, state)
        step, firsts, outputs = max(_SLOTS_AT_ONCE // x.shape[1], 1), first_groups.tolist(), []
        summaries = k[:, 0].contiguous(), v[:, 0].contiguous()
        for number, own in enumerate(zip(*(part.split(step) for part in (q, k, v, first_groups)), strict=True)):
            start = number * step
            earlier = [part[firsts[start] : start + step] for part in summaries]
            # Computed again in the backward pass, since the masks of all steps grow with the square of the length.
            outputs.append(checkpoint(_attend, *own, *earlier, start, firsts[start], use_reentrant=False))
        return self.o_proj(torch.cat(outputs).flatten(-2))


def _attend(q: Tensor, k: Tensor, v: Tensor, first: Tensor, *rest: Any) -> Tensor:
    summary_k, summary_v, start, summary_start = rest
    slot = torch.arange(q.shape[0] * q.shape[1], device=q.device)
    group, summary = slot // q.shape[1], summary_start + torch.arange(len(summary_k), device=q.device)
    earlier = (summary >= first.to(q.device)[group, None]) & (summary < start + group[:, None])
    visible = torch.cat([earlier, (group[:, None] == group) & (slot[:, None] >= slot)], 1)
    k, v = (torch.cat([old, new.flatten(0, 1)])[None] for old, new in ((summary_k, k), (summary_v, v)))
    return attend_visible(q.flatten(0, 1)[None], k, v, visible[None])[0].unflatten(0, q.shape[:2])
