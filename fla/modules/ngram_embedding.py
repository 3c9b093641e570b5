"""The hashed n-gram embeddings that some layers of Qwen4 add to their residual streams."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.modules.convolution import causal_conv1d
from fla.modules.residual_streams import PerStreamNorm
from fla.state.protocol import MixerState

__all__ = ["NgramEmbedding"]


class _EarlierValues(nn.Module):
    """Delays channel c of `x` [B, T, C] by c + 1 tokens. As a convolution, it gets its past from any `MixerState`."""

    def forward(self, x: Tensor, cache: Tensor | None = None, **layout: Any) -> tuple[Tensor, Tensor | None]:
        taps = torch.eye(x.shape[2] + 1, dtype=x.dtype, device=x.device)[:-1].flip(0)
        with torch.autocast(x.device.type, enabled=False):
            return causal_conv1d(x, taps, initial_state=cache, **layout)


class _DilatedConvolution(nn.Conv1d):
    """A causal depthwise convolution and SiLU, called as a `ShortConvolution` is."""

    def forward(self, x: Tensor, cache: Tensor | None = None, **layout: Any) -> Any:  # type: ignore[override]
        gap = self.dilation[0] - 1
        taps = F.pad(self.weight.mT, (gap, 0)).flatten(1)[:, gap:]
        return causal_conv1d(x, taps, initial_state=cache, activation="silu", **layout)


class NgramEmbedding(nn.Module):
    """Looks up the n-grams that end at each token. Each stream gates the result, and a convolution adds context.

    An n-gram's hash is the XOR of its ids, each times the multiplier of its distance from the last. Each head takes
    the hash modulo its own size.

    Args:
        hidden_size: The channels D of one stream.
        streams: The number of residual streams.
        multipliers: One for each token of the longest n-gram. The n-grams have from 2 to that many tokens.
        head_sizes: The rows of each head: equally many heads for each n, those of bigrams first.
        head_dim: The channels of a row.
        boundary_token: The id that ends a text. It stands for all tokens before it, and before a sequence's start.
        conv_size: The taps of the convolution, which lie as far apart as the longest n-gram is long.
        rows_multiple: The table's rows are padded to a multiple of this.
        norm_eps: Epsilon of the zero-centred norms.
    """

    def __init__(
        self,
        hidden_size: int,
        streams: int,
        multipliers: Sequence[int],
        head_sizes: Sequence[int],
        head_dim: int,
        boundary_token: int,
        conv_size: int = 4,
        rows_multiple: int = 1,
        norm_eps: float = 1e-6,
    ) -> None:
        super().__init__()
        sizes = {"head_dim": [head_dim], "conv_size": [conv_size], "rows_multiple": [rows_multiple]}
        for name, values in (sizes | {"multipliers": multipliers, "head_sizes": head_sizes}).items():
            if not all(type(value) is int and 0 < value < 2**63 for value in values):
                raise ValueError(f"`{name}` takes only positive 64-bit integers, got {values}")
        order = len(multipliers)
        if order < 2 or not head_sizes or len(head_sizes) % (order - 1):
            raise ValueError(
                f"`head_sizes` needs equally many entries for each n from 2 to the {order} `multipliers`, "
                f"got {len(head_sizes)}"
            )
        self.hidden_size, self.streams, self.boundary_token = hidden_size, streams, boundary_token
        self.multipliers, self.head_sizes = tuple(multipliers), tuple(head_sizes)
        width, features = streams * hidden_size, len(head_sizes) * head_dim
        self.earlier = _EarlierValues()
        self.table = nn.Embedding(rows_multiple * math.ceil(sum(head_sizes) / rows_multiple), head_dim)
        self.key_proj = nn.Linear(features, width, bias=False)
        self.value_proj = nn.Linear(features, hidden_size, bias=False)
        self.norm_key = PerStreamNorm(hidden_size, streams, norm_eps)
        self.norm_query = PerStreamNorm(hidden_size, streams, norm_eps)
        self.norm_conv = PerStreamNorm(hidden_size, streams, norm_eps)
        self.conv1d = _DilatedConvolution(width, width, conv_size, dilation=order, groups=width, bias=False)

    def forward(self, streams: Tensor, input_ids: Tensor, state: MixerState) -> Tensor:
        """Returns what is added to `streams` [B, T, streams * D], whose tokens are `input_ids` [B, T].

        `state` holds the ids of the tokens before them.
        """
        features = self.table(self._rows(input_ids.long(), state)).flatten(-2)
        products = self.norm_key(self.key_proj(features)) * self.norm_query(streams)
        scores = products.unflatten(-1, (self.streams, -1)).sum(-1, keepdim=True) / math.sqrt(self.hidden_size)
        gates = (scores.sign() * scores.abs().clamp_min(1e-6).sqrt()).sigmoid()
        values = (gates * self.value_proj(features)[..., None, :]).flatten(-2)
        return values + state.conv(self.conv1d, self.norm_conv(values))

    def _rows(self, ids: Tensor, state: MixerState) -> Tensor:
        """Returns each head's row of the table, [B, T, heads]."""
        reach = len(self.multipliers) - 1
        # 0 is both a boundary and the state before a sequence. float32 holds every id below 2^24.
        codes = (ids + 1).masked_fill(ids == self.boundary_token, 0).float()
        before = state.conv(self.earlier, codes[..., None].repeat(1, 1, reach)).long()
        earlier_ids = (before - 1).masked_fill((before == 0).cumsum(-1) > 0, self.boundary_token)
        hashes = [ids * self.multipliers[0]]
        for distance, multiplier in enumerate(self.multipliers[1:]):
            hashes.append(hashes[-1] ^ (earlier_ids[..., distance] * multiplier))
        heads = enumerate(zip(self.head_sizes, accumulate(self.head_sizes, initial=0), strict=False))
        heads_for_each_n = len(self.head_sizes) // reach
        return torch.stack([hashes[1 + head // heads_for_each_n] % size + start for head, (size, start) in heads], -1)
