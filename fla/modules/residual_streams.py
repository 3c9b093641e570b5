"""Qwen4's gated access to several residual streams."""

import torch.nn.functional as F
from torch import Tensor, nn

from fla.modules.norm import group_norm
from fla.modules.zero_centered_norm import ZeroCenteredRMSNorm

__all__ = ["StreamGate"]


class PerStreamNorm(ZeroCenteredRMSNorm):
    """Normalises each of `count` streams that lie side by side, [..., count * D]."""

    def __init__(self, hidden_size: int, count: int, eps: float) -> None:
        super().__init__(count * hidden_size, eps)
        self.count = count

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return group_norm(x, self.gain(), eps=self.eps, is_rms_norm=True, num_groups=self.count)


class StreamGate(nn.Module):
    """Takes the place of a sublayer's norm where the residual is `count` streams side by side, [..., count * D].

    Args:
        hidden_size: D.
        count: The number of streams.
        rank: The rank of the gate that weighs each channel of each stream.
        eps: Epsilon of the zero-centred RMS norm on each stream.
        writes: Whether a sublayer's output goes back into the streams. The model's final gate only reads.
    """

    def __init__(self, hidden_size: int, count: int, rank: int, eps: float = 1e-6, writes: bool = True) -> None:
        super().__init__()
        self.count = count
        self.norm = PerStreamNorm(hidden_size, count, eps)
        self.read_down = nn.Linear(count * hidden_size, rank, bias=False)
        self.read_up = nn.Linear(rank, count * hidden_size, bias=False)
        self.write_proj = nn.Linear(count * hidden_size, count, bias=False) if writes else None

    def forward(self, streams: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """Returns the gated mean [..., D] of `streams` [..., count * D].

        If the gate `writes`, each stream's share [..., count] follows.
        """
        normalised = self.norm(streams)
        gate = self.read_up(F.silu(self.read_down(normalised) / self.count)).sigmoid()
        mean = (gate * normalised).unflatten(-1, (self.count, -1)).mean(-2)
        if self.write_proj is None:
            return mean
        return mean, 2 * (self.write_proj(normalised) / self.count).sigmoid()


def add_to_streams(streams: Tensor, output: Tensor, shares: Tensor) -> Tensor:
    """Adds a sublayer's `output` [..., D], times each of `shares` [..., count], to `streams` [..., count * D]."""
    return streams + (shares[..., None] * output[..., None, :]).flatten(-2)
