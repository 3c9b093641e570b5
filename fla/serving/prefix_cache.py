"""States after prefixes of earlier prompts. A recurrence cannot rewind, so only a snapshot's exact prefix is a hit."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple

from fla.serving.pages import Capacity, Pages
from fla.serving.request import Request


class Snapshot(NamedTuple):
    length: int
    slot: int
    pages: Sequence[int]


def _keys(request: Request, lengths: Iterable[int]) -> Iterator[tuple[int, bytes]]:
    """For ascending lengths, in one pass over the tokens."""
    digest, start = sha256(), 0
    for length in lengths:
        digest.update(request.tokens[start:length])
        start = length
        yield request.adapter, digest.digest()


def _count_down(counts: Counter[int], items: Iterable[int]) -> None:
    for item in items:
        counts[item] -= 1
        if not counts[item]:
            del counts[item]


class PrefixCache:
    """Snapshots inside prompts serve shared beginnings. Those at the end of a prompt or a reply serve a next turn.

    Every request leaves two ends, and most are never used. So beyond a quarter of the slots, ends are evicted first.
    """

    def __init__(self, capacity: Capacity, pages: Pages) -> None:
        self.capacity, self.pages = capacity, pages
        self.snapshots: OrderedDict[tuple[int, bytes], Snapshot] = OrderedDict()  # least recently used first
        self.ends: set[tuple[int, bytes]] = set()
        self.reserved_ends = capacity.snapshots // 4
        self.free_slots = list(capacity.snapshot_slots)
        self.lengths: Counter[int] = Counter()
        self.held: Counter[int] = Counter()  # pages

    @property
    def bytes(self) -> int:
        return len(self.snapshots) * self.capacity.slot_bytes + len(self.held) * self.capacity.page_bytes

    def find(self, request: Request, longest: int) -> Snapshot:
        """The longest hit. A chat's earlier ends do not count as used, or they would push out others' latest."""
        keys = _keys(request, sorted(length for length in self.lengths if length <= longest))
        hits = [key for key in keys if key in self.snapshots]
        for key in hits:
            if key is hits[-1] or key not in self.ends:
                self.snapshots.move_to_end(key)
        return self.snapshots[hits[-1]] if hits else Snapshot(0, self.capacity.empty_slot, [])

    def add(self, request: Request, is_end: bool) -> int | None:
        """Returns the slot to which the request's state must be copied, if it is to be kept."""
        capacity, length = self.capacity, request.computed
        pages = request.pages[: capacity.pages_for(length)]
        too_large = capacity.slot_bytes + len(pages) * capacity.page_bytes > capacity.prefix_bytes
        if too_large or not capacity.snapshots or (length % capacity.page_size and not is_end):
            return None
        assert length <= len(request.tokens)  # the host knows every token that the state has read
        if (key := next(_keys(request, [length]))) in self.snapshots:
            return None
        if not self.free_slots:
            if is_end and not self.ends and not self.reserved_ends:
                return None
            self.evict(coming_ends=is_end)
        self.snapshots[key] = Snapshot(length, self.free_slots.pop(), self.pages.share(pages))
        if is_end:
            self.ends.add(key)
        self.lengths[length] += 1
        self.held.update(pages)
        while self.bytes > capacity.prefix_bytes:
            self.evict()
        return self.snapshots[key].slot if key in self.snapshots else None

    def evict(self, coming_ends: int = 0) -> None:
        """Drops the least recently used snapshot of the kind that has more than its share."""
        has_few_others = len(self.snapshots) - len(self.ends) <= 1
        takes_end = bool(self.ends) and (len(self.ends) + coming_ends > self.reserved_ends or has_few_others)
        key = next(key for key in self.snapshots if (key in self.ends) == takes_end)
        snapshot = self.snapshots.pop(key)
        self.ends.discard(key)
        self.free_slots.append(snapshot.slot)
        self.pages.release(snapshot.pages)
        _count_down(self.lengths, [snapshot.length])
        _count_down(self.held, snapshot.pages)

    def clear(self) -> None:
        while self.snapshots:
            self.evict()
