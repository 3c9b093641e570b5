"""Causal depthwise convolutions as long as the input, by FFT, as in H3 and Hyena."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fla.utils.checks import check_tensor, warn_unknown
from fla.utils.precision import widen

__all__ = ["ImplicitLongConvolution", "LongConvolution", "PositionalEmbedding"]


class _Long(nn.Module):
    def __init__(self, hidden_size: int, max_len: int, unknown: dict[str, Any]) -> None:
        super().__init__()
        warn_unknown(type(self).__name__, unknown)
        self.hidden_size, self.max_len = hidden_size, max_len

    def taps(self, length: int) -> Tensor:
        """The first `length` of them, or all there are, as [C, taps]."""
        raise NotImplementedError

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """y_t = x_t + sum_j taps[:, j] * x_{t-j} for `x` [B, T, C]. Each row is one sequence."""
        if args or any(value is not None for value in kwargs.values()):
            raise TypeError(f"{type(self).__name__} takes `x` alone: it has no mask, cache or packing")
        check_tensor("x", x, ["B", "T", self.hidden_size])
        length, wide = x.shape[1], widen(x)
        if x.numel() == 0:
            return x.clone()
        spectra = [torch.fft.rfft(z, 2 * length) for z in (wide.mT, self.taps(length).to(wide.dtype))]
        return (wide + torch.fft.irfft(spectra[0] * spectra[1], 2 * length)[..., :length].mT).to(x.dtype)


class LongConvolution(_Long):
    """A causal convolution that learns `max_len` taps for each of `hidden_size` channels."""

    def __init__(self, hidden_size: int, max_len: int, **kwargs: Any) -> None:
        super().__init__(hidden_size, max_len, kwargs)
        self.filter = nn.Parameter(torch.empty(hidden_size, max_len))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.filter)

    def taps(self, length: int) -> Tensor:
        return self.filter[:, :length]


class PositionalEmbedding(nn.Module):
    """`emb_dim` fixed features for each of `seq_len` positions: its share of the length, and some waves."""

    def __init__(self, emb_dim: int, seq_len: int, **kwargs: Any) -> None:
        super().__init__()
        warn_unknown(type(self).__name__, kwargs)
        if emb_dim < 3 or emb_dim % 2 == 0:
            raise ValueError(f"`d_emb` or `emb_dim` must be odd and at least 3, got {emb_dim}")
        self.z = nn.Parameter(torch.empty(1, seq_len, emb_dim), requires_grad=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        length, bands = self.z.shape[1], self.z.shape[2] // 2
        angle = torch.outer(torch.arange(length) * (-2 * math.pi / length), torch.linspace(1e-4, bands - 1, bands))
        self.z.copy_(torch.cat([torch.linspace(0, 1, length)[:, None], angle.cos(), angle.sin()], 1))

    def forward(self, L: int) -> Tensor:
        """Returns [1, L, emb_dim], for the first `L` positions."""
        return self.z[:, :L]


class ImplicitLongConvolution(_Long):
    """A causal convolution of `hidden_size` channels with `max_len` taps.

    An MLP of width `d_hidden` makes the taps from `d_emb` features of their position.
    """

    def __init__(self, hidden_size: int, max_len: int, d_emb: int = 3, d_hidden: int = 16, **kwargs: Any) -> None:
        super().__init__(hidden_size, max_len, kwargs)
        self.d_emb, self.pos_emb = d_emb, PositionalEmbedding(d_emb, max_len)
        self.mlp = nn.Sequential(nn.Linear(d_emb, d_hidden), nn.ReLU(), nn.Linear(d_hidden, hidden_size))

    def taps(self, length: int) -> Tensor:
        return self.mlp(self.pos_emb.z[0, :length]).T
