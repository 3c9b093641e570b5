"""What the host sends for one call of the model, padded to the shape of a graph."""

from array import array
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla.runtime.cuda_graph import bucket
from fla.runtime.device_io import upload
from fla.serving.lora import NO_ADAPTER
from fla.serving.pages import Capacity
from fla.serving.request import Span
from fla.state.pool import SPARE_PAGE

_FEWEST_SEQUENCES = 8


class SpanInputs(NamedTuple):
    """The integers that describe N spans of T tokens in all: sequences on the host, and then tensors."""

    seen: Any  # [N]
    sources: Any  # [N]
    targets: Any  # [N]
    adapters: Any = ()  # [T], if any span has one
    tokens: Any = ()  # [T], for a prefill; for a decode step, those that the device must not choose, and else -1
    cu_seqlens: Any = ()  # [N + 1], for a prefill
    settings: Any = ()  # see `encode_settings`
    lengths: Any = ()  # [N], for drafts: the most tokens that each request reads
    stop_ids: Any = ()  # [N * STOPS_ON_DEVICE], for drafts

    @classmethod
    def of(cls, spans: list[Span], capacity: Capacity, count: int, length: int) -> "SpanInputs":
        """Pads to `count` spans and `length` tokens. Padding starts from the empty slot, and ends in the spare one."""
        adapters, padding = array("q"), count - len(spans)
        if has_adapters(spans):
            for span in spans:
                adapters += array("q", [span.request.adapter]) * (span.end - span.start)
            adapters += array("q", [NO_ADAPTER]) * (length - len(adapters))
        return cls(
            seen=[span.start for span in spans] + [0] * padding,
            sources=[span.source for span in spans] + [capacity.empty_slot] * padding,
            targets=[span.target for span in spans] + [capacity.spare_slot] * padding,
            adapters=adapters,
        )


def has_adapters(spans: list[Span]) -> bool:
    return any(span.request.adapter for span in spans)


def batch_bucket(size: int) -> int:
    """The next of 1, 2, 4, 8, 16, 24, 32, 48 and so on."""
    return 1 << (size - 1).bit_length() if size < _FEWEST_SEQUENCES else bucket(size, _FEWEST_SEQUENCES)


class PageTable:
    """Makes the page tables of calls with up to `rows` spans. A pool without pages has None for a table."""

    def __init__(self, capacity: Capacity, rows: int, device: torch.device) -> None:
        self._capacity, self._rows, self._device = capacity, rows, device
        self._fixed: Tensor | None = None
        self._shown: tuple[int, array] | None = None  # what `_fixed` holds

    def new(self, spans: list[Span], count: int, longest: int) -> Tensor | None:
        """int32 [count, pages for `longest` tokens]."""
        table = self._on_host(spans, count, longest)
        return self._upload(table, count) if table else None

    def fixed(self, spans: list[Span], count: int, longest: int, shown: int) -> Tensor | None:
        """The same at a fixed address, with the columns for `shown` tokens, or for 0 with all that there can be."""
        table = self._on_host(spans, count, longest)
        if not table:
            return None
        if self._fixed is None:
            shape = (self._rows, self._capacity.pages)
            self._fixed = torch.full(shape, SPARE_PAGE, dtype=torch.int32, device=self._device)
        if self._shown != (count, table):  # no sequence reaches the stale columns after these
            self._shown = None
            self._fixed[:count, : len(table) // count] = self._upload(table, count)
            self._shown = count, table
        return self._fixed[:count, : self._capacity.pages_for(shown) or None]

    def _on_host(self, spans: list[Span], count: int, longest: int) -> array:
        columns = min(self._capacity.pages_for(longest), self._capacity.pages)
        table = array("i", [SPARE_PAGE]) * (count * columns)
        for index, span in enumerate(spans if columns else ()):
            pages = span.request.pages[:columns]
            table[index * columns : index * columns + len(pages)] = pages
        return table

    def _upload(self, table: array, count: int) -> Tensor:
        return upload(torch.frombuffer(table, dtype=torch.int32), self._device).view(count, -1)
