"""How the engine's memory is divided, and who uses which pages."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from fla.state.pool import SPARE_PAGE, StateLayout

_DEFAULT_SNAPSHOTS, _DEFAULT_TOKENS, _DEFAULT_HOST_BYTES = 256, 2**20, 2**32
_DEFAULT_RUNNING, _MOST_RUNNING_ON_A_GPU = 64, 256
_DEFAULT_CHUNK, _LARGE_CHUNK, _ROOMY_BYTES = 2048, 8192, 2**35
_MORE_THAN_ANY_DEVICE = 2**46
_TOKEN_ID_BYTES = 8  # each slot has its next input beside it


def default_prefill_chunk(device: torch.device) -> int:
    """Larger where the GPU has memory to spare."""
    is_roomy = device.type == "cuda" and torch.cuda.mem_get_info(device)[0] >= _ROOMY_BYTES
    return _LARGE_CHUNK if is_roomy else _DEFAULT_CHUNK


def _default_running(device: torch.device, slot_bytes: int, memory_bytes: int | None, prefix_bytes: int | None) -> int:
    """As many as fit in a quarter of a GPU's free memory. More slots never take pages from a given `memory_bytes`."""
    if device.type != "cuda" or memory_bytes is not None:
        return _DEFAULT_RUNNING
    free = torch.cuda.mem_get_info(device)[0] - (prefix_bytes or 0)
    return min(max(free // 4 // slot_bytes, 1), _MOST_RUNNING_ON_A_GPU)


@dataclass(frozen=True)
class Capacity:
    """The sizes of the state pool. Its first `running` slots are for requests."""

    running: int
    slot_bytes: int
    snapshots: int
    prefix_bytes: int
    pages: int
    page_size: int
    page_bytes: int  # 0 if no layer keeps an unbounded history

    @classmethod
    def plan(
        cls,
        layout: StateLayout,
        device: torch.device,
        *,
        running: int | None,
        page_size: int,
        memory_bytes: int | None,
        prefix_bytes: int | None,
    ) -> "Capacity":
        """Divides `memory_bytes` among slots, snapshots and pages. A size of None is chosen for the device."""
        slot, page = _TOKEN_ID_BYTES + layout.slot_bytes, page_size * layout.paged_token_bytes
        running = running or _default_running(device, slot, memory_bytes, prefix_bytes)
        least, most_pages = cls(running, slot, 0, 0, 1, page_size, page).bytes, memory_bytes
        if memory_bytes is None:
            most_pages = max(_DEFAULT_TOKENS // page_size, running)
            memory_bytes = least + (prefix_bytes or 0)
            if device.type == "cuda":
                memory_bytes += max(torch.cuda.mem_get_info(device)[0] - memory_bytes, 0) // 2
            else:
                memory_bytes += _DEFAULT_HOST_BYTES
        if memory_bytes < least + (prefix_bytes or 0):
            raise ValueError(
                f"`memory_bytes` is {memory_bytes}, but `max_running={running}` needs at least {least}, "
                f"and `prefix_cache_bytes` another {prefix_bytes or 0}"
            )
        budget = (memory_bytes - least) // 4 if prefix_bytes is None else prefix_bytes
        snapshots = budget // (slot + page)
        snapshots = min(snapshots, _DEFAULT_SNAPSHOTS) if prefix_bytes is None else snapshots
        pages = min(1 + (memory_bytes - least - snapshots * slot) // page, most_pages or 0) if page else 0
        capacity = cls(running, slot, snapshots, budget, pages, page_size, page)
        if capacity.bytes > _MORE_THAN_ANY_DEVICE:
            raise ValueError(
                f"the engine would need {capacity.bytes} bytes: "
                "lower `max_running`, `page_size`, `memory_bytes` or `prefix_cache_bytes`"
            )
        return capacity

    @property
    def empty_slot(self) -> int:
        """Holds the state before any token, and is never written."""
        return self.running

    @property
    def spare_slot(self) -> int:
        """Takes the writes of padding."""
        return self.running + 1

    @property
    def snapshot_slots(self) -> range:
        return range(self.running + 2, self.slots)

    @property
    def slots(self) -> int:
        return self.running + 2 + self.snapshots

    @property
    def bytes(self) -> int:
        return self.slots * self.slot_bytes + (self.pages + 2) * self.page_bytes

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size) if self.page_bytes else 0


class Pages:
    """A page is free when its last user has let go. Only one request ever appends to a page."""

    def __init__(self, count: int) -> None:
        self.free = list(range(count, SPARE_PAGE, -1))
        self.users: dict[int, int] = {}

    def take(self, count: int) -> array:
        return self.share([self.free.pop() for _ in range(count)])

    def share(self, pages: Sequence[int]) -> array:
        for page in pages:
            self.users[page] = self.users.get(page, 0) + 1
        return array("i", pages)

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.users[page] -= 1
            if not self.users[page]:
                del self.users[page]
                self.free.append(page)
