"""Decides what each step runs, first come first served. It holds no tensor and never needs a token's value."""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from fla.serving.pages import Capacity, Pages
from fla.serving.prefix_cache import PrefixCache
from fla.serving.request import Request, Span
from fla.serving.stats import Stats

__all__ = ["QueueFull"]

MOST_PROMPTS = 32  # in one step
_PADDED_CHUNKS = 4  # attention pads a step's prompts to one length; together they may be this many chunks long


class QueueFull(RuntimeError):
    """`max_queue` requests are waiting already."""


class Plan(NamedTuple):
    """One step, in the order in which it runs. Copies are (source, target)."""

    final_snapshots: list[tuple[int, int]]  # slots of requests that have ended
    page_copies: list[tuple[int, int]]  # partly filled pages of snapshots, for the requests that continue them
    decodes: list[Span]
    prefills: list[Span]
    snapshots: list[tuple[int, int]]


class Scheduler:
    """`snapshots_are_stale` is asked before a snapshot is used."""

    def __init__(
        self,
        capacity: Capacity,
        prefill_chunk: int,
        attends: bool,
        stats: Stats,
        snapshots_are_stale: Callable[[], bool],
    ) -> None:
        self.capacity, self.prefill_chunk, self.attends, self.stats = capacity, prefill_chunk, attends, stats
        self.snapshots_are_stale = snapshots_are_stale
        self.final_snapshots: list[tuple[int, int]] = []  # for the next plan
        self.pages = Pages(capacity.pages)
        self.prefixes = PrefixCache(capacity, self.pages)
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.free_slots = list(reversed(range(capacity.running)))
        self.decoding: dict[Request, None] = {}
        self.parked: Request | None = None  # its prompt is partly read
        self.resume_slot = capacity.empty_slot  # where the state of `parked` lies: at first in a snapshot
        self.latest: Request | None = None  # the last one admitted
        self.branch = 0  # where its prompt leaves that of the one before

    @property
    def running(self) -> list[Request]:
        return [*self.decoding, *([self.parked] if self.parked else [])]

    def add(self, request: Request) -> None:
        request.slot, request.pages, request.computed, request.is_stale = None, [], 0, False
        self.waiting[request] = None

    def forget_prefixes(self) -> None:
        """Drops all snapshots, and takes none of the requests that are running."""
        self.prefixes.clear()
        self.latest = None
        for request in self.running:
            request.is_stale = True

    def finish(self, request: Request, keeps_state: bool = True) -> None:
        """Releases a request that needs no more steps. With `keeps_state`, a chat's next turn can continue it."""
        if keeps_state and request in self.decoding:
            self._snapshot(request, self.final_snapshots, is_end=True)
        self.release(request)

    def _snapshot(self, request: Request, copies: list[tuple[int, int]], is_end: bool) -> None:
        assert request.slot is not None
        if not request.is_stale and (slot := self.prefixes.add(request, is_end)) is not None:
            copies.append((request.slot, slot))

    def release(self, request: Request) -> None:
        self.waiting.pop(request, None)
        self.pages.release(request.pages)
        self.decoding.pop(request, None)
        if request is self.parked:
            self.parked = None
        if request.slot is not None:
            self.free_slots.append(request.slot)
        request.slot, request.pages = None, []

    def plan(self) -> Plan:
        for request in [request for request in self.decoding if request.computed == request.length]:
            self.finish(request)  # its last token is on its way to the host
        preemptions = self.stats.preemptions
        if self.capacity.page_bytes:
            self._extend_pages()
        plan, self.final_snapshots = Plan(self.final_snapshots, [], [], [], []), []
        for request in self.decoding:
            assert request.slot is not None
            request.computed += 1
            plan.decodes.append(Span(request, request.computed - 1, request.computed, request.slot, request.slot))
        if preemptions == self.stats.preemptions:  # or else the first in the queue still lacks its newest token
            self._plan_prefills(plan)
        for span in plan.prefills:  # only now, since no prompt of this step can start from them
            self._snapshot(span.request, plan.snapshots, is_end=span.samples)
        return plan

    def _extend_pages(self) -> None:
        """The oldest request always gets its page, so every request ends."""
        for request in sorted(self.decoding, key=lambda request: request.arrival):
            while request.slot is not None and not self._reserve(request, request.computed + 1):
                youngest = max(self.running, key=lambda request: request.arrival)
                self.release(youngest)
                self.add(youngest)
                self.waiting.move_to_end(youngest, last=False)
                self.stats.preemptions += 1

    def _reserve(self, request: Request, tokens: int) -> bool:
        needed = self.capacity.pages_for(tokens) - len(request.pages)
        while len(self.pages.free) < needed and self.prefixes.snapshots:
            self.prefixes.evict()
        if len(self.pages.free) < needed:
            return False
        request.pages += self.pages.take(needed)
        return True

    def _plan_prefills(self, plan: Plan) -> None:
        budget, longest, size = self.prefill_chunk, 0, self.capacity.page_size
        while budget and len(plan.prefills) < MOST_PROMPTS and len(self.decoding) < self.capacity.running:
            if (request := self.parked or next(iter(self.waiting), None)) is None:
                return
            longest = max(longest, len(request.tokens))
            crowded = self.attends and (len(plan.prefills) + 1) * longest > _PADDED_CHUNKS * self.prefill_chunk
            if plan.prefills and (crowded or budget < min(size, len(request.tokens))):
                return
            if request is not self.parked and not self._admit(request, plan):
                return
            assert request.slot is not None
            start, end = request.computed, min(request.computed + budget, len(request.tokens))
            if start < self.branch < end:
                end = self.branch
            elif end < len(request.tokens) and end - end % size > start:
                end -= end % size  # where other prompts' chunks end too
            done = end == len(request.tokens)
            plan.prefills.append(Span(request, start, end, self.resume_slot, request.slot, done))
            request.computed, self.resume_slot, budget = end, request.slot, budget - (end - start)
            self.stats.prefilled_tokens += end - start
            if not done:
                return
            self.parked, self.decoding[request] = None, None

    def _admit(self, request: Request, plan: Plan) -> bool:
        reusable = min(request.recorded, len(request.tokens) - 1) if request.records else len(request.tokens) - 1
        found = self.prefixes.find(request, reusable)
        if found.length and self.snapshots_are_stale():
            self.forget_prefixes()
            found = self.prefixes.find(request, reusable)
        full_pages = found.length // self.capacity.page_size
        request.pages = self.pages.share(found.pages[:full_pages])
        if not self._reserve(request, len(request.tokens)):
            self.pages.release(request.pages)
            request.pages = []
            return False
        if len(found.pages) > full_pages:
            plan.page_copies.append((found.pages[-1], request.pages[full_pages]))
        del self.waiting[request]
        request.slot, request.computed, self.resume_slot = self.free_slots.pop(), found.length, found.slot
        self.branch = self._shared_length(request, found.length, reusable) if self.capacity.snapshots else 0
        self.parked = self.latest = request
        if not request.result.token_ids:
            request.result.cached_tokens = found.length
        self.stats.prefix_hits += found.length > 0
        self.stats.prefix_misses += found.length == 0
        self.stats.cached_tokens += found.length
        return True

    def _shared_length(self, request: Request, known: int, most: int) -> int:
        """Two prompts in a row with one beginning announce more of them, so a chunk will end where they part."""
        other, size = self.latest, self.capacity.page_size
        end = known - known % size
        if other is None or other is request or other.adapter != request.adapter:
            return 0
        while end + size <= most and request.tokens[end : end + size] == other.tokens[end : end + size]:
            end += size
        return end
