"""Copies between the host and the device that make neither wait."""

from array import array
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

R = TypeVar("R", bound=NamedTuple)


def upload(x: Tensor, device: torch.device) -> Tensor:
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)


def upload_integers(values: array | list[int], device: torch.device) -> Tensor:
    """Returns them as int64."""
    return upload(torch.frombuffer(array("q", values), dtype=torch.long), device)


def download(x: Tensor) -> Tensor:
    """The result may be read once the current stream has reached this point."""
    return x.to("cpu", non_blocking=x.is_cuda)


class Arrival:
    """The point that the current stream has reached now. After `wait`, all earlier downloads may be read."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def hold_stream(self) -> None:
        """Makes the stream that is current now wait, and not the host."""
        if self._event is not None:
            torch.cuda.current_stream(self._device).wait_event(self._event)


class PackedRecord(Generic[R]):
    """A named tuple of integer sequences, sent to the device in one copy, `buffer`."""

    def __init__(self, record: R, device: torch.device) -> None:
        self._kind: Any = type(record)
        self._fields: list[slice] = []
        values = array("q")
        for field in record:
            self._fields.append(slice(len(values), len(values) + len(field)))
            values.extend(field)
            values.extend([0] * (len(values) % 2))  # each field is aligned to 16 bytes, so that kernels compile once
        self.buffer = upload_integers(values, device)

    def unpack(self, buffer: Tensor) -> R:
        """The record as int64 views of `buffer`, which is `self.buffer` or a graph's copy of it."""
        return self._kind(*(buffer[field] for field in self._fields))
