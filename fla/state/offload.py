"""Copies between a GPU and pinned host memory, on a side stream so that they overlap with computation."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def side_stream(device: torch.device) -> Iterator[torch.cuda.Stream | None]:
    """Runs its body on the side stream, after the work queued so far. Yields the stream that it left."""
    if device.type != "cuda":
        yield None
        return
    main = torch.cuda.current_stream(device)
    _stream(device).wait_stream(main)
    with torch.cuda.stream(_stream(device)):
        yield main


def join(device: torch.device) -> None:
    """Makes later GPU work wait for the side stream."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).wait_stream(_stream(device))


def finish(device: torch.device) -> None:
    """Makes the host wait for the side stream."""
    if device.type == "cuda":
        _stream(device).synchronize()


def to_host(x: Tensor) -> Tensor:
    if not x.is_cuda:
        return x.cpu()
    x.record_stream(_stream(x.device))  # or its memory could be reused before the copy has run
    return torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True).copy_(x, non_blocking=True)


def to_device(x: Tensor, device: torch.device, consumer: torch.cuda.Stream | None) -> Tensor:
    x = x.to(device, non_blocking=consumer is not None)
    if consumer is not None:
        x.record_stream(consumer)
    return x
