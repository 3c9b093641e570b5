"""Decides what each step runs, first come first served. It holds no tensor and never needs a token's value."""

from array import array
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from fla.serving.pages import Capacity, Pages
from fla.serving.prefix_cache import PrefixCache
from fla.serving.request import Request, Span
from fla.serving.stats import Stats

__all__ = ["QueueFull"]

MOST_PROMPTS = 32  # in one step
_PADDED_CHUNKS = 4  # a step's prompts, if padded to one length, may together be this many chunks long


class QueueFull(RuntimeError):
    """`max_queue` requests are waiting already."""


class Plan(NamedTuple):
    """One step, in the order in which it runs. Copies are (source, target)."""

    final_snapshots: list[tuple[int, int]]  # slots of requests that have ended
    page_copies: list[tuple[int, int]]  # partly filled pages of snapshots, for the requests that continue them
    decodes: list[Span]
    prefills: list[Span]
    snapshots: list[tuple[int, int]]
    verifies: bool = False  # whether the decode spans go on with drafts


class StepLimits(NamedTuple):
    """What the runner can do in one step.

    Attributes:
        pads_prompts: Whether attention pads a step's prompts to one length.
        drafts: For each request, in a step that verifies any.
        grain: In deterministic mode, prompts are cut only at multiples of this, and no reply is read as a prompt.
    """

    prefill_chunk: int
    pads_prompts: bool
    drafts: int
    grain: int | None


class Scheduler:
    """`snapshots_are_stale` is asked before a snapshot is used."""

    def __init__(
        self, capacity: Capacity, limits: StepLimits, stats: Stats, snapshots_are_stale: Callable[[], bool]
    ) -> None:
        self.capacity, self.limits, self.stats = capacity, limits, stats
        self.grain = limits.grain or capacity.page_size  # where chunks end, so that other prompts can share them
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
        self.fork = 0  # where the further samples of its prompt will start
        self.verifying: set[Request] = set()  # their latest step may have read drafts that `computed` lacks

    @property
    def running(self) -> list[Request]:
        return [*self.decoding, *([self.parked] if self.parked else [])]

    def add(self, request: Request) -> None:
        request.slot, request.pages, request.computed, request.is_stale = None, array("i"), 0, False
        self.waiting[request] = None

    def forget_prefixes(self) -> None:
        """Drops all snapshots, and takes none of the requests that are running."""
        self.prefixes.clear()
        self.latest = None
        for request in self.running:
            request.is_stale = True

    def finish(self, request: Request, keeps_state: bool = True) -> None:
        """Releases a request that needs no more steps. With `keeps_state`, a chat's next turn can continue it."""
        if keeps_state and request in self.decoding and self.limits.grain is None and self._is_settled(request):
            request.computed = min(request.computed, request.length)
            self._snapshot(request, self.final_snapshots, is_end=True)
        self.release(request)

    def _is_settled(self, request: Request) -> bool:
        """Whether the host knows all that the request's state has read, or will have after the step that is running."""
        if min(request.computed, request.length) > len(request.tokens):  # it ended among accepted drafts
            return False
        takes_no_drafts = request.computed >= request.length or request.tokens[-1] in request.stops_on_device
        return takes_no_drafts or request not in self.verifying

    def accept_drafts(self, request: Request, count: int) -> None:
        self.stats.drafted_tokens += self.limits.drafts
        self.stats.accepted_drafts += count
        if request in self.decoding:  # or else it has been pre-empted since
            request.computed += count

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
        request.slot, request.pages = None, array("i")

    def plan(self, verifies: bool) -> Plan:
        for request in [request for request in self.decoding if request.computed == request.length]:
            self.finish(request)  # its last token is on its way to the host
        preemptions = self.stats.preemptions
        if self.capacity.page_bytes:
            self._extend_pages(self.limits.drafts if verifies else 0)
        plan, self.final_snapshots = Plan(self.final_snapshots, [], [], [], [], verifies), []
        self.verifying = set(self.decoding if verifies else ())
        for request in self.decoding:
            assert request.slot is not None
            request.computed = end = request.computed + 1
            plan.decodes.append(Span(request, end - 1, end, request.slot, request.slot, end >= len(request.tokens)))
        if preemptions == self.stats.preemptions:  # or else the first in the queue still lacks its newest token
            self._plan_prefills(plan)
        for span in plan.prefills:  # only now, since no prompt of this step can start from them
            request = span.request
            if self.limits.grain is None:
                is_fork = request.has_copies and span.end == request.prompt_length - 1
                self._snapshot(request, plan.snapshots, is_end=span.samples or is_fork)
            elif span.end % self.grain == 0:
                self._snapshot(request, plan.snapshots, is_end=False)
        return plan

    def _extend_pages(self, drafts: int) -> None:
        """The oldest request always gets its page, so every request ends."""
        page_size, reach = self.capacity.page_size, 2 * drafts  # with those of the running step
        near_the_end = [r for r in self.decoding if r.computed + reach >= len(r.pages) * page_size]
        for request in sorted(near_the_end, key=lambda request: request.arrival):
            tokens = min(request.computed + reach, request.length + drafts) + 1
            while request.slot is not None and not self._reserve(request, tokens):
                youngest = max(self.running, key=lambda request: request.arrival)
                self.release(youngest)
                self.add(youngest)
                self.waiting.move_to_end(youngest, last=False)
                self.stats.preemptions += 1

    def _reserve(self, request: Request, tokens: int) -> bool:
        needed = self.capacity.pages_for(tokens) - len(request.pages)
        if needed <= 0:
            return True
        while len(self.pages.free) < needed and self.prefixes.snapshots:
            self.prefixes.evict()
        if len(self.pages.free) < needed:
            return False
        request.pages += self.pages.take(needed)
        return True

    def _plan_prefills(self, plan: Plan) -> None:
        limits, budget, longest, size = self.limits, self.limits.prefill_chunk, 0, self.grain
        while budget and len(plan.prefills) < MOST_PROMPTS and len(self.decoding) < self.capacity.running:
            if (request := self.parked or next(iter(self.waiting), None)) is None:
                return
            length = self._prefill_length(request)
            longest = max(longest, length)
            crowded = limits.pads_prompts and (len(plan.prefills) + 1) * longest > _PADDED_CHUNKS * limits.prefill_chunk
            if plan.prefills and (crowded or budget < min(size, length)):
                return
            if request is not self.parked and not self._admit(request, plan):
                return
            assert request.slot is not None
            start, end = request.computed, min(request.computed + budget, length)
            if cuts := [cut for cut in (self.branch, self.fork) if start < cut <= end]:
                end = min(cuts)
            elif end < length and end - end % size > start:
                end -= end % size
            done = end == length
            plan.prefills.append(Span(request, start, end, self.resume_slot, request.slot, end == len(request.tokens)))
            request.computed, self.resume_slot, budget = end, request.slot, budget - (end - start)
            self.stats.prefilled_tokens += end - start
            if not done:
                return
            self.parked, self.decoding[request] = None, None

    def _prefill_length(self, request: Request) -> int:
        return len(request.tokens) if self.limits.grain is None else request.prompt_length

    def _admit(self, request: Request, plan: Plan) -> bool:
        reusable = self._prefill_length(request) - 1
        reusable = min(request.recorded, reusable) if request.records else reusable
        found = self.prefixes.find(request, reusable)
        if found.length and self.snapshots_are_stale():
            self.forget_prefixes()
            found = self.prefixes.find(request, reusable)
        full_pages = found.length // self.capacity.page_size
        request.pages = self.pages.share(found.pages[:full_pages])
        if not self._reserve(request, len(request.tokens)):
            self.pages.release(request.pages)
            request.pages = array("i")
            return False
        if len(found.pages) > full_pages:
            plan.page_copies.append((found.pages[-1], request.pages[full_pages]))
        del self.waiting[request]
        request.slot, request.computed, self.resume_slot = self.free_slots.pop(), found.length, found.slot
        self.branch = self._shared_length(request, found.length, reusable) if self.capacity.snapshots else 0
        forks = request.has_copies and self.capacity.snapshots and not request.generated
        self.fork = reusable - reusable % (self.limits.grain or 1) if forks else 0
        self.parked = self.latest = request
        if not request.result.token_ids:
            request.result.cached_tokens = found.length
        self.stats.prefix_hits += found.length > 0
        self.stats.prefix_misses += found.length == 0
        self.stats.cached_tokens += found.length
        return True

    def _shared_length(self, request: Request, known: int, most: int) -> int:
        """Two prompts in a row with one beginning announce more of them, so a chunk will end where they part."""
        other, size = self.latest, self.grain
        end = known - known % size
        if other is None or other is request or other.adapter != request.adapter:
            return 0
        while end + size <= most and request.tokens[end : end + size] == other.tokens[end : end + size]:
            end += size
        return end
