"""States after prefixes of earlier prompts. A recurrence cannot rewind, so only a snapshot's exact prefix is a hit."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import NamedTuple

from fla.serving.pages import Capacity, Pages
from fla.serving.request import Request


class Snapshot(NamedTuple):
    length: int
    slot: int
    pages: list[int]


def _keys(request: Request, lengths: Iterable[int]) -> Iterator[tuple[int, bytes]]:
    """For ascending lengths, in one pass over the tokens."""
    digest, start = sha256(), 0
    for length in lengths:
        digest.update(request.tokens[start:length])
        start = length
        yield request.adapter, digest.digest()


class PrefixCache:
    def __init__(self, capacity: Capacity, pages: Pages) -> None:
        self.capacity, self.pages = capacity, pages
        self.snapshots: OrderedDict[tuple[int, bytes], Snapshot] = OrderedDict()  # least recently used first
        self.free_slots = list(capacity.snapshot_slots)
        self.lengths: Counter[int] = Counter()
        self.held: Counter[int] = Counter()  # pages

    @property
    def bytes(self) -> int:
        return len(self.snapshots) * self.capacity.slot_bytes + len(self.held) * self.capacity.page_bytes

    def find(self, request: Request, longest: int) -> Snapshot:
        found = Snapshot(0, self.capacity.empty_slot, [])
        for key in _keys(request, sorted(length for length in self.lengths if length <= longest)):
            if key in self.snapshots:
                self.snapshots.move_to_end(key)
                found = self.snapshots[key]
        return found

    def add(self, request: Request) -> int | None:
        """Returns the slot to which the request's state must be copied, if it is to be kept."""
        capacity, length = self.capacity, request.computed
        pages = request.pages[: capacity.pages_for(length)]
        too_large = capacity.slot_bytes + len(pages) * capacity.page_bytes > capacity.prefix_bytes
        if too_large or not capacity.snapshots or length % capacity.page_size:
            return None
        if (key := next(_keys(request, [length]))) in self.snapshots:
            return None
        if not self.free_slots:
            self.evict()
        self.snapshots[key] = Snapshot(length, self.free_slots.pop(), self.pages.share(pages))
        self.lengths[length] += 1
        self.held.update(pages)
        while self.bytes > capacity.prefix_bytes:
            self.evict()
        return self.snapshots[key].slot

    def evict(self) -> None:
        snapshot = self.snapshots.popitem(last=False)[1]
        self.free_slots.append(snapshot.slot)
        self.pages.release(snapshot.pages)
        self.lengths -= Counter([snapshot.length])
        self.held -= Counter(snapshot.pages)

    def clear(self) -> None:
        while self.snapshots:
            self.evict()
