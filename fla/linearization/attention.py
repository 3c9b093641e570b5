"""Describes one softmax layer, from its weights and from its attention on a sample."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fla.layers.attn import Attention
from fla.layers.base.heads import repeat_heads
from fla.state.batch import Batch
from fla.state.eager import EagerState


@dataclass(frozen=True)
class Heads:
    """A softmax layer as plain float32 matrices. Grouped keys and values are repeated for each query head.

    Attributes:
        q, k: [H, K, D], with any norm folded in, and without biases or rotary positions.
        v: [H, V, D].
        o: [D, H * V].
        gate: [H * V, D], if a sigmoid gates the output.
        distance: [H], how many tokens back a head looks on average.
        entropy: [H], that of its attention weights.
        x: [B, T, D], the sample's input to the layer.
        output: [B, T, H, V], its input to `o`.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    o: Tensor
    gate: Tensor | None
    distance: Tensor
    entropy: Tensor
    x: Tensor
    output: Tensor


class _WeighingState(EagerState):
    """Attends in plain PyTorch, and keeps the weights [B, H, T, T] and the output [B, T, H, V]."""

    weights: Tensor
    output: Tensor

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        keys, values = repeat_heads(q.shape[2], k.float(), v.float())
        scores = torch.einsum("bthk,bshk->bhts", q.float(), keys) / math.sqrt(q.shape[3])
        lags = _lags(q.shape[1], q.device)
        self.weights = scores.masked_fill((lags < 0) | (lags >= (window or q.shape[1])), -math.inf).softmax(-1)
        self.output = torch.einsum("bhts,bshv->bthv", self.weights, values)
        return self.output.to(v.dtype)


def _lags(length: int, device: torch.device) -> Tensor:
    positions = torch.arange(length, device=device)
    return positions[:, None] - positions


@torch.no_grad()
def describe_heads(layer: Any, x: Tensor) -> Heads:
    """Describes an `Attention` or a `MultiheadLatentAttention`, given its input [B, T, D] on a sample."""
    state, gate = _WeighingState(Batch(*x.shape[:2])), getattr(layer, "g_proj", None)
    if isinstance(layer, Attention):
        Attention.mix(layer, x, state)  # not a subclass's, which may choose among the keys
        q, k, v = _plain_projections(layer, x)
    else:
        layer.mix(x, state)
        q, k, v = _latent_projections(layer, x)
    output = state.output if gate is None else state.output * gate(x).sigmoid().view_as(state.output)
    # The first token is an attention sink: a head that looks there reads almost nothing.
    weights = state.weights[..., 1:, 1:]
    distance = (weights * _lags(x.shape[1] - 1, x.device)).sum((0, 2, 3)) / weights.sum((0, 2, 3)).clamp_min(1e-12)
    entropy = torch.special.entr(state.weights).sum(-1).mean((0, 2))
    gate = None if gate is None else gate.weight.float()
    return Heads(q, k, v, layer.o_proj.weight.float(), gate, distance, entropy, x.float(), output)


def _plain_projections(layer: Any, x: Tensor) -> list[Tensor]:
    matrices = []
    for projection, norm in ((layer.q_proj, layer.q_norm), (layer.k_proj, layer.k_norm), (layer.v_proj, None)):
        y, weight = projection(x), projection.weight.float()
        if norm is not None:
            weight = _with_norm(weight, y, layer.split_heads(y, norm).flatten(2))
        heads = weight.unflatten(0, (-1, layer.head_dim))
        matrices.append(heads.repeat_interleave(layer.num_heads // len(heads), 0))
    return matrices


def _latent_projections(layer: Any, x: Tensor) -> list[Tensor]:
    q, kv = (
        _as_matrix(projection, x).unflatten(0, (layer.num_heads, -1)) for projection in (layer.q_proj, layer.kv_proj)
    )
    k, v = kv.tensor_split([layer.qk_nope_head_dim], 1)
    return [q, torch.cat([k, layer.k_rope.weight.float().expand(layer.num_heads, -1, -1)], 1), v]


def _as_matrix(projection: Any, x: Tensor) -> Tensor:
    if isinstance(projection, nn.Linear):
        return projection.weight.float()
    down, norm, up = projection
    latent = down(x)
    return up.weight.float() @ _with_norm(down.weight.float(), latent, norm(latent))


def _with_norm(weight: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Scales each row of `weight` by the least-squares factor from a norm's input [B, T, rows] to its output."""
    before, after = before.float(), after.float()
    return weight * ((before * after).sum((0, 1)) / before.square().sum((0, 1)).clamp_min(1e-12))[:, None]
