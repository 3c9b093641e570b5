"""Carries out a plan on the device, without waiting for it. The host sends integers; tokens stay where they are."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla.models.base.causal_lm import CausalLM
from fla.models.base.decode_graph import MODEL_CLASSES
from fla.runtime.decode_runner import DecodeRunner, SlotCall
from fla.runtime.model_guard import ModelGuard
from fla.serving.device_io import PackedRecord, download, upload, upload_integers
from fla.serving.logit_rules import apply_rules
from fla.serving.lora import HOOKS_LOCK, NO_ADAPTER, Adapters
from fla.serving.pages import Capacity
from fla.serving.request import Request, Span
from fla.serving.sampler import Scores, sample, score
from fla.serving.scheduler import MOST_PROMPTS, Plan
from fla.state.batch import Batch
from fla.state.pool import SPARE_PAGE, StateLayout, StatePool
from fla.state.protocol import StateProvider
from fla.state.slots import SlotBatch, SlotStates
from fla.state.store import StateStore

_LEAST_SEQUENCES, _LEAST_TOKENS, _LEAST_HISTORY = 8, 128, 256  # of a graph
_MOST_TOKENS_AHEAD = 16384  # larger graphs are captured at first use
NOT_FINITE = -1  # in place of a token whose logits hold NaN or +inf, or only -inf
NONE_ALLOWED = -2  # in place of a token where the request's rules leave none
_SCORED_AT_ONCE = 512  # positions of a prompt, whose logits would not fit together


class SpanInputs(NamedTuple):
    """The integers that describe N spans of T tokens in all: sequences on the host, and then tensors."""

    seen: Any  # [N]
    sources: Any  # [N]
    targets: Any  # [N]
    adapters: Any  # [T]
    tokens: Any = ()  # [T], for a prefill
    cu_seqlens: Any = ()  # [N + 1], for a prefill


class Record(NamedTuple):
    """What a request asked to know of the positions of one span."""

    span: Span
    hidden: Tensor | None
    scores: list[Scores]  # of consecutive pieces


class Outputs(NamedTuple):
    """On their way to the host until `arrival` has happened."""

    spans: list[Span]
    tokens: Tensor
    scores: Scores | None
    records: list[Record]
    arrival: Any

    def wait(self) -> list[int]:
        """Returns each span's token."""
        if self.arrival is not None:
            self.arrival.synchronize()
        return self.tokens.tolist()


def bucket(size: int, least: int) -> int:
    """The next of least, 2 least, 3 least, 4 least, 6 least, 8 least, 12 least and so on."""
    step = max(least, (1 << (size - 1).bit_length()) // 4)
    return -(-size // step) * step


class Runner:
    """Owns the state pool and the graphs. `sizes` are the keywords of `Capacity.plan`."""

    def __init__(self, model: CausalLM, prefill_chunk: int, cuda_graphs: bool, **sizes: Any) -> None:
        self.model, self.decoder, self.device = model, model.get_decoder(), model.device
        self.prefill_chunk, self.cuda_graphs, self.adapters = prefill_chunk, cuda_graphs, Adapters(model)
        kind = self.device.type
        self.autocast = partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        with self.mode():
            self._layout = StateLayout(self.probe(2).layers)
            self.attends = self._layout.attends
            self.capacity = Capacity.plan(self._layout, self.device, **sizes)
            with HOOKS_LOCK:
                self.guard = ModelGuard(model, self.device, MODEL_CLASSES, cuda_graphs)
        self.allocate()

    def allocate(self) -> None:
        """Takes the memory for states, and captures the common graphs."""
        capacity = self.capacity
        with self.mode():
            self.pool = StatePool(self._layout, capacity.slots, capacity.pages, capacity.page_size)
            self.pool.fill(capacity.empty_slot, self._layout.slot)
            self.pool.fill(capacity.spare_slot, self._layout.slot)
            self.next_tokens = torch.zeros(capacity.slots, dtype=torch.long, device=self.device)
            self._graph_pages: Tensor | None = None  # the page table that all decode graphs read
            self.drop_graphs()
            self._capture_ahead()

    def release(self) -> None:
        """Gives back what `allocate` took. No step may run until that is called again."""
        self.pool, self._graph_pages = StatePool(self._layout, slots=0), None
        self.drop_graphs()
        torch.cuda.empty_cache()  # for other processes; without a GPU it does nothing

    @contextmanager
    def mode(self) -> Iterator[None]:
        """Autocast as at the start, which gave the pool its dtypes. Inference mode hides copies from `capture`."""
        with torch.inference_mode(False), torch.no_grad(), self.autocast():
            yield

    def drop_graphs(self) -> None:
        replayable = self.cuda_graphs and self.guard.fingerprint.replayable
        self.decodes = DecodeRunner(self.pool, self.device, replayable)
        self.prefills = DecodeRunner(self.pool, self.device, replayable and not self.attends, warns=False)
        self._gathers_history: bool | None = None

    @contextmanager
    def changing_adapters(self) -> Iterator[Adapters]:
        factors = self.adapters.factors
        try:
            yield self.adapters
        finally:
            if self.adapters.factors is not factors:
                self.drop_graphs()

    def _capture_ahead(self) -> None:
        """The common shapes, on padding alone. The largest comes first, and the others reuse its memory."""
        for runner, run, most, least in (
            (self.decodes, self._decode, self.capacity.running, _LEAST_SEQUENCES),
            (self.prefills, self._prefill, min(self.prefill_chunk, _MOST_TOKENS_AHEAD), _LEAST_TOKENS),
        ):
            for size in sorted({min(bucket(n + 1, least), most) for n in range(0, most, least)}, reverse=True):
                if runner.graphs.enabled:
                    run([], size)

    def probe(self, tokens: int) -> StateStore:
        """The cache after an empty sequence and one of `tokens` tokens."""
        store, cu_seqlens = StateStore(), torch.tensor([0, 0, tokens], device=self.device)
        with self.mode():
            self._forward(None, cu_seqlens.new_zeros(1, tokens), Batch(1, tokens, cu_seqlens, documents=True), store)
        return store

    def launch(self, plan: Plan, previous: Outputs | None) -> Outputs | None:
        """`previous` is the last step's, whose tokens the requests do not hold yet."""
        spans = plan.decodes + plan.prefills
        with self.mode():
            for source, target in plan.final_snapshots:
                self.pool.copy_slot(source, target)
            if not spans:
                return None
            for source, target in plan.page_copies:
                self.pool.copy_page(source, target)
            parts = [self._decode(plan.decodes)] if plan.decodes else []
            parts += [self._prefill(plan.prefills)] if plan.prefills else []
            for source, target in plan.snapshots:
                self.pool.copy_slot(source, target)
            hidden = torch.cat(parts) if len(parts) > 1 else parts[0]
            ends = list(accumulate(span.end - span.start for span in spans))
            records = [self._record(s, hidden[:end]) for s, end in zip(spans, ends, strict=True) if s.request.records]
            if plan.prefills:
                hidden = hidden[upload_integers([end - 1 for end in ends], self.device)]
            logits = self._head(hidden, [span.request.adapter for span in spans])
            has_rules = any(span.request.has_rules for span in spans)
            ruled = apply_rules(logits, spans, _newest_tokens(spans, previous)) if has_rules else logits
            tokens = sample(ruled, spans)
            self.next_tokens.index_copy_(0, upload_integers([span.target for span in spans], self.device), tokens)
            tops = [span.request.options.top_logprobs for span in spans if span.request.options.logprobs]
            scores = score(logits, tokens, max(tops)) if tops else None
            if has_rules:
                tokens = tokens.where(ruled.amax(1).isfinite(), NONE_ALLOWED)
            tokens = download(tokens.where(logits.amax(1).isfinite(), NOT_FINITE))
        arrival = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None
        return Outputs(spans, tokens, scores, records, arrival)

    def _decode(self, spans: list[Span], count: int = 0) -> Tensor:
        """Returns the hidden state [spans, D] of one token for each span. A graph pads them to `count` or more."""
        count, longest = count or len(spans), self._longest(spans)
        if self.decodes.graphs.enabled:
            count = min(bucket(count, _LEAST_SEQUENCES), self.capacity.running)
            page_table, longest = self._page_table_for_graph(spans, count, longest)
        else:
            page_table = self._page_table(spans, count, longest)
        inputs = PackedRecord(self._span_inputs(spans, count, count), self.device)
        adapted = any(span.request.adapter for span in spans)

        def make_call(buffer: Tensor) -> SlotCall:
            x = inputs.unpack(buffer)
            where = SlotBatch(Batch(count, 1), x.seen, longest, x.sources, x.targets, page_table)
            tokens = self.next_tokens.index_select(0, x.sources)[:, None]
            return SlotCall(partial(self._forward, x.adapters if adapted else None), tokens, where)

        return self.decodes.run((count, longest, adapted), inputs.buffer, make_call)[: len(spans)]

    def _prefill(self, spans: list[Span], length: int = 0) -> Tensor:
        """Returns the hidden states [tokens, D] of the spans. A graph pads them to `length` or more."""
        tokens = array("q")
        for span in spans:
            tokens += span.request.tokens[span.start : span.end]
        real = len(tokens)
        length, count, longest = length or real, len(spans), self._longest(spans)
        if self.prefills.graphs.enabled:
            length = min(bucket(length, _LEAST_TOKENS), self.prefill_chunk)
            few = min(max(4, length // 512), MOST_PROMPTS)  # a padding prompt still has its state copied
            count = few if count <= few else MOST_PROMPTS
        tokens += array("q", [0]) * (length - real)
        cu_seqlens = list(accumulate([0, *(span.end - span.start for span in spans), *[0] * (count - len(spans))]))
        record = self._span_inputs(spans, count, length)._replace(tokens=tokens, cu_seqlens=cu_seqlens)
        inputs, page_table = PackedRecord(record, self.device), self._page_table(spans, count, longest)
        adapted = any(span.request.adapter for span in spans)
        is_fresh = self.attends and not any(span.start for span in spans)

        def make_call(buffer: Tensor) -> SlotCall:
            x = inputs.unpack(buffer)
            batch = Batch(1, length, x.cu_seqlens, documents=True)
            where = SlotBatch(batch, x.seen, longest, x.sources, x.targets, page_table, is_fresh)
            return SlotCall(partial(self._forward, x.adapters if adapted else None), x.tokens[None], where)

        # Models that attend replay no prefill, so nothing of their history is in the key.
        return self.prefills.run((length, count, adapted), inputs.buffer, make_call)[:real]

    def _span_inputs(self, spans: list[Span], count: int, length: int) -> SpanInputs:
        """Pads to `count` spans and `length` tokens. Padding starts from the empty slot, and ends in the spare one."""
        adapters, padding = array("q"), count - len(spans)
        for span in spans:
            adapters += array("q", [span.request.adapter]) * (span.end - span.start)
        return SpanInputs(
            seen=[span.start for span in spans] + [0] * padding,
            sources=[span.source for span in spans] + [self.capacity.empty_slot] * padding,
            targets=[span.target for span in spans] + [self.capacity.spare_slot] * padding,
            adapters=adapters + array("q", [NO_ADAPTER]) * (length - len(adapters)),
        )

    def _longest(self, spans: list[Span]) -> int:
        return max((span.end for span in spans), default=1) if self.attends else 0

    def _page_table(self, spans: list[Span], count: int, longest: int) -> Tensor | None:
        """int32 [count, pages for `longest` tokens], or None if the pool has no pages."""
        columns = min(self.capacity.pages_for(longest), self.capacity.pages)
        if not columns:
            return None
        table = array("i", [SPARE_PAGE]) * (count * columns)
        for index, span in enumerate(spans):
            pages = span.request.pages[:columns]
            table[index * columns : index * columns + len(pages)] = array("i", pages)
        return upload(torch.frombuffer(table, dtype=torch.int32), self.device).view(count, columns)

    def _page_table_for_graph(self, spans: list[Span], count: int, longest: int) -> tuple[Tensor | None, int]:
        """The page table at a fixed address, and the history length that the graph is made for.

        Where attention reads its pages in place, one graph serves all lengths, and that length is 0.
        """
        if self._gathers_history is None:
            self._gathers_history = self.attends and self._probe_gathering()
        table = self._page_table(spans, count, longest)
        longest = bucket(longest, _LEAST_HISTORY) if self._gathers_history else 0
        if table is None:
            return None, longest
        if self._graph_pages is None:
            self._graph_pages = table.new_full((self.capacity.running, self.capacity.pages), SPARE_PAGE)
        self._graph_pages[:count, : table.shape[1]] = table  # no sequence reaches the stale columns after these
        return self._graph_pages[:count, : self.capacity.pages_for(longest) or None], longest

    def _probe_gathering(self) -> bool:
        """Runs one token of padding, to see whether a decode step's cost follows the longest history."""
        inputs = PackedRecord(self._span_inputs([], 1, 1), self.device)
        x = inputs.unpack(inputs.buffer)
        states = SlotStates(
            self.pool, SlotBatch(Batch(1, 1), x.seen, 1, x.sources, x.targets, self._page_table([], 1, 1))
        )
        self._forward(None, x.seen.new_zeros(1, 1), states.batch, states)
        return states.gathers_history

    def _forward(self, adapters: Tensor | None, tokens: Tensor, batch: Batch, states: StateProvider) -> Tensor:
        with self.adapters.applied(adapters):
            return self.decoder.run_tokens(tokens, batch, states).flatten(0, 1)

    def _head(self, hidden: Tensor, adapters: list[int]) -> Tensor:
        head = self.model.lm_head
        with self.adapters.applied(upload_integers(adapters, self.device) if any(adapters) else None, head):
            return head(hidden)

    def _record(self, span: Span, hidden: Tensor) -> Record:
        """The span's positions are the last of `hidden`."""
        request, hidden, scores = span.request, hidden[span.start - span.end :], []
        following = request.tokens[span.start + 1 : min(span.end + 1, request.prompt_length)]
        if request.options.prompt_logprobs and following:
            targets = upload_integers(following, self.device).split(_SCORED_AT_ONCE)
            pieces = zip(hidden[: len(following)].split(_SCORED_AT_ONCE), targets, strict=True)
            top = request.options.top_logprobs
            scores = [score(self._head(x, [request.adapter] * len(x)), y, top) for x, y in pieces]
        return Record(span, download(hidden) if request.options.hidden_states else None, scores)


def _newest_tokens(spans: list[Span], previous: Outputs | None) -> dict[Request, int]:
    """Waits for the last step, if a penalty or a grammar needs its token. The GPU has this step's forward to do."""
    if previous is None or not any(span.request.reads_history for span in spans):
        return {}
    return {span.request: token for span, token in zip(previous.spans, previous.wait(), strict=True)}
