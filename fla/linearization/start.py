"""The first weights of a new mixer. Decay, beta and scale are computed as in Taylor-Calibrate (arXiv 2606.16429)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.evals.training import mixed_precision
from fla.linearization.attention import Heads
from fla.linearization.mixers import Parts, Replacement

_VALUE_RMS = 0.3  # before SiLU, which is close to linear there


@torch.no_grad()
def copy_projections(parts: Parts, teacher: Heads) -> None:
    """Copies q, k, v and o, and has each convolution pass its input on."""
    for projection, taps, source in zip(parts.projections, parts.taps, (teacher.q, teacher.k, teacher.v), strict=True):
        projection.copy_(source.flatten(0, 1))
        taps.zero_()
        taps[..., -1] = 1
    parts.output.weight.copy_(teacher.o)


@torch.no_grad()
def compute_start(replacement: Replacement, mixer: nn.Module, teacher: Heads) -> None:
    """Fits a float32 mixer with copied projections to the teacher's attention on the sample."""
    parts = replacement.parts(mixer)
    (q, k, v), (_, _, value_taps) = parts.projections, parts.taps
    # Queries and keys share a large constant part. Without rotary positions it only makes all keys look alike.
    mean = F.normalize(teacher.x.mean((0, 1)), dim=0)
    for projection in (q, k):
        projection -= 0.5 * (projection @ mean)[:, None] * mean
    value_taps *= _VALUE_RMS / _rms(teacher.x @ v.T)
    half_lives = teacher.distance.clamp_min(0.5)
    replacement.start_gates(mixer, teacher, (math.log(2) / half_lives).clamp(1e-3, 5))
    _fit_output_scale(mixer, parts, teacher)


def _fit_output_scale(mixer: nn.Module, parts: Parts, teacher: Heads) -> None:
    """Scales each head by the least-squares factor to the teacher's, but keeps a tenth of its size, so it can learn."""
    seen: list[Tensor] = []

    def record(projection: nn.Module, args: Any) -> None:
        seen.append(args[0])

    with parts.output.register_forward_pre_hook(record), mixed_precision(teacher.x.device):
        mixer(teacher.x)
    ours, theirs, tokens_and_channels = seen[0].float().view_as(teacher.output), teacher.output, (0, 1, 3)
    power = ours.square().mean(tokens_and_channels).clamp_min(1e-12)
    least = 0.1 * (theirs.square().mean(tokens_and_channels).clamp_min(1e-12) / power).sqrt()
    factors = ((ours * theirs).mean(tokens_and_channels) / power).maximum(least)
    common = factors.log().mean().exp()  # it goes to the norm, so the projection stays near the teacher's size
    parts.gain.mul_(common)
    parts.output.weight.mul_((factors / common).repeat_interleave(theirs.shape[3]))


def _rms(x: Tensor) -> Tensor:
    return x.square().mean().sqrt().clamp_min(1e-6)
