"""The cross-entropy of a block of logits and its gradient, by hand, so that no graph holds on to the block."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fla._compat.torch_internals import assert_on_device, in_func_transform, name_process_group, process_group_named
from fla.utils.checks import INTEGERS, check_tensor
from fla.utils.hardware import uses_kernels
from fla.utils.precision import widen

SETTINGS_SCHEMA = "SymInt ignore_index, float smoothing, float scale, float? cap, float z_scale, str? group"


class Settings(NamedTuple):
    ignore_index: int
    smoothing: float
    scale: float
    cap: float | None
    z_scale: float
    group: str | None  # the name of the process group over which the classes are split


def checked_settings(
    ignore_index: int, smoothing: float, scale: float, cap: float | None, z_scale: float, group: Any, reduction: str
) -> Settings:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"`reduction` must be 'mean', 'sum' or 'none', got {reduction!r}")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"`label_smoothing` must be between 0 and 1, got {smoothing}")
    if cap is not None and not cap > 0:
        raise ValueError(f"`logit_softcapping` must be positive or None, got {cap}")
    cap, name = None if cap is None else float(cap), None if group is None else name_process_group(group)
    return Settings(ignore_index, float(smoothing), float(scale), cap, float(z_scale), name)


def check_labels(name: str, labels: Tensor, classes: int, ignore_index: int) -> None:
    """The host does not wait for a GPU, so there a bad label is a device-side assertion, as in PyTorch's own loss."""
    bad = (labels != ignore_index) & ((labels < 0) | (labels >= classes))
    if torch.compiler.is_compiling() or not labels.is_cpu or type(labels) is not Tensor or in_func_transform():
        assert_on_device(~bad.any(), f"`{name}` holds a label outside the vocabulary")
    elif bad.any():
        raise ValueError(f"`{name}` holds {labels[bad][0]}: neither {ignore_index} nor one of the {classes} classes")


def weigh_targets(
    target: Tensor, like: Tensor, classes: int, class_weight: Tensor | None, ignore_index: int, group: Any
) -> tuple[Tensor, Tensor]:
    """Checks the targets of the rows of `like`. Returns them flat, and what the mean divides by, which is never 0."""
    check_tensor("target", target, like.shape[:-1], like.device, INTEGERS)
    classes *= 1 if group is None else group.size()
    target = target.flatten().long()
    check_labels("target", target, classes, ignore_index)
    counted = target != ignore_index
    if class_weight is None:
        return target, counted.sum().clamp_min(1)
    check_tensor("class_weight", class_weight, [classes], like.device)
    if class_weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("`class_weight` gets no gradient, so it must not require one")
    total = (widen(class_weight)[target * counted] * counted).sum()
    return target, torch.where(total == 0, 1, total)


def reduce_rows(values: Tensor, reduction: str, divisor: Tensor, shape: torch.Size) -> Tensor:
    if reduction == "none":
        return values.view(shape)
    return values.sum() / divisor if reduction == "mean" else values.sum()


class Objective:
    """loss = mass * lse - hard * z_target - sum_v shares_v z_v + z_scale * lse^2, for scaled and capped logits z."""

    def __init__(
        self, target: Tensor, class_weight: Tensor | None, width: int, like: Tensor, settings: Settings
    ) -> None:
        self.settings, self.width = settings, width
        self.group = None if settings.group is None else process_group_named(settings.group)
        rank, ranks = (0, 1) if self.group is None else (self.group.rank(), self.group.size())
        self.first, self.target, self.counted = rank * width, target, target != settings.ignore_index
        self.place = target - self.first  # among the classes of this rank
        precise = torch.promote_types(like.dtype, torch.float32)
        weights = like.new_ones(ranks * width, dtype=precise) if class_weight is None else class_weight.to(precise)
        self.hard = self.mass = weights[target * self.counted] * (1 - settings.smoothing)
        self.shares = None
        if settings.smoothing:
            shares = weights * (settings.smoothing / (ranks * width))
            self.shares, self.mass = shares[self.first : self.first + width], self.hard + shares.sum()

    def _squash(self, logits: Tensor) -> Tensor:
        z, cap = widen(logits) * self.settings.scale, self.settings.cap
        return z if cap is None else z.div_(cap).tanh_().mul_(cap)

    def _from_all_ranks(self, *vectors: Tensor) -> tuple[Tensor, ...]:
        """Each vector of every rank, as [ranks, rows]."""
        assert self.group is not None
        own = torch.stack([*vectors, torch.full_like(vectors[0], self.width)])
        parts = [torch.empty_like(own) for _ in range(self.group.size())]
        dist.all_gather(parts, own, self.group)
        *gathered, widths = torch.stack(parts, 1)
        assert_on_device((widths == self.width).all(), "each rank of `process_group` must hold as many classes")
        return tuple(gathered)

    def statistics(self, logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        """Each row's log-sum-exp, and the part of its loss that is linear in z."""
        if uses_kernels(logits):
            from fla.kernels.nn.cross_entropy import statistics

            lse, linear = statistics(logits, self.shares, self.settings.scale, self.settings.cap)
        else:
            z = self._squash(logits)
            lse = z.logsumexp(1)
            linear = torch.zeros_like(lse) if self.shares is None else (z * self.shares).sum(1)
        place = self.place[rows]
        nearest = place.clamp(0, self.width - 1)
        linear += torch.where(
            nearest == place, self.hard[rows] * self._squash(logits.gather(1, nearest[:, None]))[:, 0], 0
        )
        if self.group is None:
            return lse, linear
        lse, linear = self._from_all_ranks(lse, linear)
        return lse.logsumexp(0), linear.sum(0)

    def largest(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's largest logit, before scale and cap, and its class."""
        value, index = logits.max(1)
        if self.group is None:
            return widen(value), index
        values, indices = self._from_all_ranks(widen(value), index + self.first)
        value, rank = values.max(0)
        return value, indices.gather(0, rank[None])[0].long()

    def losses(self, lse: Tensor, linear: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's loss, and its z-loss alone."""
        z_loss = torch.where(self.counted, self.settings.z_scale * lse.square(), 0)
        return torch.where(self.counted, self.mass * lse - linear + z_loss, 0), z_loss

    def gradient(
        self,
        logits: Tensor,
        out: Tensor,
        rows: slice,
        lse: Tensor,
        upstream: Tensor,
        peaks: Tensor | None = None,
        dpeak: Tensor | None = None,
    ) -> None:
        """Writes the gradient of sum(upstream * loss) to `out`, with `dpeak` added at the classes `peaks`."""
        scale, cap, z_scale = self.settings.scale, self.settings.cap, self.settings.z_scale
        counted, place = self.counted[rows], self.place[rows]
        dlse = self.mass[rows] + 2 * z_scale * lse if z_scale else self.mass[rows]
        dlse, dlinear = torch.where(counted, upstream * dlse, 0), torch.where(counted, -upstream, 0)
        dtarget, peaks = dlinear * self.hard[rows], None if peaks is None else peaks - self.first
        if uses_kernels(logits):
            from fla.kernels.nn.cross_entropy import gradient

            return gradient(logits, out, scale, cap, self.shares, lse, dlse, place, dtarget, dlinear, peaks, dpeak)

        def add_at(index: Tensor, value: Tensor) -> None:
            nearest = index.clamp(0, self.width - 1)
            result.scatter_add_(1, nearest[:, None], (value * (nearest == index))[:, None])

        z = self._squash(logits)
        slope = scale if cap is None else scale * (1 - (z / cap).square())
        result = z.sub_(lse[:, None]).exp_().mul_(dlse[:, None]).masked_fill_(dlse[:, None] == 0, 0)
        add_at(place, dtarget)
        if self.shares is not None:
            result.addr_(dlinear, self.shares)
        result *= slope
        if peaks is not None and dpeak is not None:
            add_at(peaks, dpeak)
        out.copy_(result)
