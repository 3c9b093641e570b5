"""Carries out a plan on the device, without waiting for it. The host sends integers; tokens stay where they are."""

from array import array
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.nn.sampling import NOT_FINITE, choose_tokens
from fla.runtime.cuda_graph import bucket
from fla.runtime.decode_runner import SlotCall, Verified
from fla.runtime.device_io import Arrival, PackedRecord, download, upload_integers
from fla.runtime.drafters import count_accepted, mark_rejected
from fla.serving.logit_rules import apply_rules
from fla.serving.outputs import Chosen, Outputs, Record
from fla.serving.pooled_model import PooledModel
from fla.serving.request import STOPS_ON_DEVICE, Request, Span
from fla.serving.sampler import NONE_ALLOWED, Choosing, decode_settings, encode_settings, round_top, sample, with_scores
from fla.serving.scheduler import MOST_PROMPTS, Plan
from fla.serving.step_inputs import SpanInputs, batch_bucket, has_adapters
from fla.state.batch import Batch
from fla.state.slots import SlotBatch, SlotStates

_LEAST_TOKENS, _LEAST_HISTORY = 128, 256  # of a graph
_MOST_TOKENS_AHEAD = 16384  # larger graphs are captured at first use
_SCORED_AT_ONCE = 512  # positions of a prompt, whose logits would not fit together


class Runner(PooledModel):
    """A decode step is one graph from the last tokens to the next, unless a request needs the host in between."""

    def allocate(self) -> None:
        """Also captures the common graphs, on padding alone. The largest comes first, and the rest reuse its memory."""
        super().allocate()
        running, chunk = self.capacity.running, min(self.prefill_chunk, _MOST_TOKENS_AHEAD)
        verified = 0 if self.speculator is None else min(self.speculator.max_requests, running)
        lengths = {self._padded_tokens(length + 1) for length in range(0, chunk, _LEAST_TOKENS)}
        with self.mode():
            for runner, run, sizes in (
                (self.decodes, self._decode, {self._padded_rows(count + 1) for count in range(min(running, 1024))}),
                (self.decodes, self._verify, {self._padded_rows(count + 1) for count in range(verified)}),
                (self.prefills, self._prefill, lengths),
            ):
                for size in sorted(sizes, reverse=True):
                    if runner.graphs.enabled:
                        run([], size)

    def launch(self, plan: Plan, previous: Outputs | None) -> Outputs | None:
        """`previous` is the last step's, whose tokens the requests do not hold yet."""
        chosen: list[Chosen] = []
        records: list[Record] = []
        with self.mode():
            for source, target in plan.final_snapshots:
                self.pool.copy_slot(source, target)
            if not (plan.decodes or plan.prefills):
                return None
            for source, target in plan.page_copies:
                self.pool.copy_page(source, target)
            for spans in self._calls(plan.decodes, is_decode=True):
                chosen.append(self._run_decodes(spans, plan.verifies, previous, records))
            for spans in self._calls(plan.prefills, is_decode=False):
                chosen += self._run_prefills(spans, records)
            for source, target in plan.snapshots:
                self.pool.copy_slot(source, target)
        return Outputs(chosen, records, plan.verifies, Arrival(self.device))

    def _calls(self, spans: list[Span], is_decode: bool) -> list[list[Span]]:
        if self.determinism is not None:
            return self.determinism.calls(spans, is_decode)
        return [spans] if spans else []

    def _run_decodes(
        self, spans: list[Span], verifies: bool, previous: Outputs | None, records: list[Record]
    ) -> Chosen:
        count = self._padded_rows(len(spans))
        if not any(span.request.needs_host for span in spans):
            return Chosen(spans, download((self._verify if verifies else self._decode)(spans, count)))
        hidden = self._decode(spans, count, chooses=False)
        for index, span in enumerate(spans):
            if span.request.options.hidden_states:
                records.append(self._record(span, hidden[index : index + 1]))
        return self._choose_with_rules(spans, hidden, _newest_tokens(spans, previous))

    def _run_prefills(self, spans: list[Span], records: list[Record]) -> list[Chosen]:
        ends = list(accumulate(span.end - span.start for span in spans))
        hidden = self._prefill(spans, self._padded_tokens(ends[-1]))
        records += [self._record(s, hidden[:end]) for s, end in zip(spans, ends, strict=True) if s.request.records]
        lasts = [span._replace(start=span.end - 1) for span in spans if span.samples]
        if not lasts:
            return []
        for span in lasts if self.drafter is not None and self.drafter.context > 1 else ():
            self.ring.fill(span.target, upload_integers(span.request.tokens[-self.ring.size :], self.device), span.end)
        rows = [end - 1 for span, end in zip(spans, ends, strict=True) if span.samples]
        rows += [] if self.shapes is None else [0] * (self.shapes.rows - len(rows))
        return [self._choose_with_rules(lasts, hidden[upload_integers(rows, self.device)], {})]

    def _padded_rows(self, count: int) -> int:
        if self.shapes is not None:
            return self.shapes.rows
        return min(batch_bucket(count), self.capacity.running) if self.decodes.graphs.enabled else count

    def _padded_tokens(self, length: int) -> int:
        if self.shapes is not None:
            return self.shapes.tokens
        return min(bucket(length, _LEAST_TOKENS), self.prefill_chunk) if self.prefills.graphs.enabled else length

    def _padded_prompts(self, count: int, length: int) -> int:
        if self.shapes is not None:
            return self.shapes.prompts
        few = min(max(4, length // 512), MOST_PROMPTS)  # a padding prompt still has its state copied
        return (few if count <= few else MOST_PROMPTS) if self.prefills.graphs.enabled else count

    def _decode(self, spans: list[Span], count: int, chooses: bool = True) -> Tensor:
        """Reads one token of each span. Returns [count, 1, `Row`], or unless it `chooses` the hidden states."""
        record, vocabulary = SpanInputs.of(spans, self.capacity, count, count), self.model.config.vocab_size
        choosing = Choosing.of(spans, vocabulary) if chooses else None
        if choosing is not None and choosing.sampler.samples:
            record = record._replace(settings=encode_settings(spans, count, vocabulary))
        if self.determinism is not None:  # a pre-empted request decodes its reply again
            known = [s.request.tokens[s.start] if s.start < len(s.request.tokens) else -1 for s in spans]
            record = record._replace(tokens=known + [-1] * (count - len(spans)))
        inputs, adapted = PackedRecord(record, self.device), has_adapters(spans)
        page_table, longest = self._decode_pages(spans, count, 0)

        def forward(x: SpanInputs, tokens: Tensor, batch: Batch, states: SlotStates) -> Tensor:
            hidden = self.forward(x.adapters if adapted else None, tokens, batch, states)
            if choosing is None:
                return hidden
            logits = self.head(x.adapters if adapted else None, hidden)
            settings = decode_settings(x.settings, count) if choosing.sampler.samples else None
            chosen, checked = choose_tokens(logits, choosing.sampler, settings)
            self.keep_tokens(x.targets, x.seen, chosen[:, None])
            return with_scores(checked, logits, choosing.top)[:, None]

        def make_call(buffer: Tensor) -> SlotCall:
            x = inputs.unpack(buffer)
            tokens = self.ring.recent(x.sources, x.seen, 1)
            if self.determinism is not None:
                tokens = tokens.where(x.tokens[:, None] < 0, x.tokens[:, None])
            where = SlotBatch(Batch(count, 1), x.seen, longest, x.sources, x.targets, page_table)
            return SlotCall(partial(forward, x), tokens, where)

        return self.decodes.run(("decode", count, longest, adapted, choosing), inputs.buffer, make_call)

    def _verify(self, spans: list[Span], count: int) -> Tensor:
        """Drafts and verifies. Returns [count, 1 + drafts, `Row`].

        The last step may have accepted drafts that the host does not know of. So the spans' positions are lower bounds.
        """
        drafter, width, padding = self.drafter, self.drafts + 1, count - len(spans)
        assert drafter is not None
        vocabulary, adapted = self.model.config.vocab_size, has_adapters(spans)
        choosing = Choosing.of(spans, vocabulary)
        stop_ids = [token for span in spans for token in span.request.stops_on_device]
        record = SpanInputs.of(spans, self.capacity, count, count)._replace(
            settings=encode_settings(spans, count, vocabulary, 2 * width - 1) if choosing.sampler.samples else (),
            lengths=[span.request.length for span in spans] + [0] * padding,
            stop_ids=stop_ids + [-1] * (padding * STOPS_ON_DEVICE),
        )
        inputs = PackedRecord(record, self.device)
        page_table, longest = self._decode_pages(spans, count, 2 * self.drafts)

        def forward(x: SpanInputs, tokens: Tensor, batch: Batch, states: SlotStates) -> Verified:
            adapters, seen, settings = x.adapters if adapted else None, states.where.seen, None
            logits = self.head(adapters, self.forward(adapters, tokens, batch, states))
            if choosing.sampler.samples:
                settings = _settings_from(decode_settings(x.settings, count), seen - x.seen, width)
            chosen, checked = (t.view(count, width) for t in choose_tokens(logits, choosing.sampler, settings))
            accepted = count_accepted(tokens, checked, x.lengths - seen, x.stop_ids.view(count, -1), after_stop=1)
            self.keep_tokens(x.targets, seen, chosen, accepted)
            rows = with_scores(mark_rejected(checked, accepted).flatten(), logits, choosing.top)
            return Verified(rows.unflatten(0, (count, width)), accepted)

        def make_call(buffer: Tensor) -> SlotCall:
            x = inputs.unpack(buffer)
            seen = self.seen.index_select(0, x.sources)
            where = SlotBatch(Batch(count, width), seen, longest, x.sources, x.targets, page_table)
            tokens = drafter.propose(self.ring.recent(x.sources, seen, drafter.context), self.pool, where)
            return SlotCall(partial(forward, x), tokens, where)

        return self.decodes.run(("verify", count, longest, adapted, choosing), inputs.buffer, make_call)

    def _decode_pages(self, spans: list[Span], count: int, beyond: int) -> tuple[Tensor | None, int]:
        """The page table for `beyond` more tokens than the spans have, and the history length that the call is for.

        Where attention reads its pages in place, one graph serves all lengths, and that length is 0.
        """
        longest = self._longest(spans) + beyond if self.attends else 0
        if not self.decodes.graphs.enabled:
            return self.decode_pages.new(spans, count, longest), longest
        shown = bucket(longest, _LEAST_HISTORY) if self.gathers[True] else 0
        return self.decode_pages.fixed(spans, count, longest, shown), shown

    def _prefill(self, spans: list[Span], length: int) -> Tensor:
        """Returns the hidden states [length, D] of the spans and their padding."""
        tokens = array("q")
        for span in spans:
            tokens += span.request.tokens[span.start : span.end]
        tokens += array("q", [0]) * (length - len(tokens))
        count, longest, adapted = self._padded_prompts(len(spans), length), self._longest(spans), has_adapters(spans)
        cu_seqlens = list(accumulate([0, *(span.end - span.start for span in spans), *[0] * (count - len(spans))]))
        record = SpanInputs.of(spans, self.capacity, count, length)._replace(tokens=tokens, cu_seqlens=cu_seqlens)
        inputs, is_fresh = PackedRecord(record, self.device), False
        if self.prefills.graphs.enabled:  # then no layer gathers a history, so nothing of it is in the key
            page_table = self.prefill_pages.fixed(spans, count, longest, shown=0)
        else:
            page_table = self.prefill_pages.new(spans, count, longest)
            is_fresh = self.attends and self.shapes is None and not any(span.start for span in spans)

        def make_call(buffer: Tensor) -> SlotCall:
            x = inputs.unpack(buffer)
            batch = Batch(1, length, x.cu_seqlens, documents=True)
            where = SlotBatch(batch, x.seen, longest, x.sources, x.targets, page_table, is_fresh)
            return SlotCall(partial(self.forward, x.adapters if adapted else None), x.tokens[None], where)

        return self.prefills.run((length, count, adapted), inputs.buffer, make_call)

    def _longest(self, spans: list[Span]) -> int:
        return max((span.end for span in spans), default=1) if self.attends else 0

    def _choose_with_rules(self, spans: list[Span], hidden: Tensor, newest: dict[Request, int]) -> Chosen:
        """Chooses outside a graph. `hidden` has a row for each span of one token, and then any padding."""
        inputs = PackedRecord(SpanInputs.of(spans, self.capacity, len(hidden), len(hidden)), self.device)
        x = inputs.unpack(inputs.buffer)
        logits = self.head(x.adapters if has_adapters(spans) else None, hidden)
        if any(span.request.has_rules for span in spans):
            tokens = sample(apply_rules(logits, spans, newest), spans)
            tokens = tokens.where(tokens != NOT_FINITE, NONE_ALLOWED).where(logits.amax(1).isfinite(), NOT_FINITE)
        else:
            tokens = sample(logits, spans)
        self.keep_tokens(x.targets, x.seen, tokens.clamp_min(0)[:, None])
        return Chosen(spans, download(with_scores(tokens, logits, Choosing.of(spans, logits.shape[1]).top)[:, None]))

    def _record(self, span: Span, hidden: Tensor) -> Record:
        """The span's positions are the last of `hidden`."""
        request, hidden, scores = span.request, hidden[span.start - span.end :], []
        following = request.tokens[span.start + 1 : min(span.end + 1, request.prompt_length)]
        if request.options.prompt_logprobs and following:
            targets = upload_integers(following, self.device).split(_SCORED_AT_ONCE)
            pieces = zip(hidden[: len(following)].split(_SCORED_AT_ONCE), targets, strict=True)
            scores = [self._score(request, x, y) for x, y in pieces]
        return Record(span, download(hidden) if request.options.hidden_states else None, scores)

    def _score(self, request: Request, hidden: Tensor, tokens: Tensor) -> Tensor:
        count, padding = len(tokens), _SCORED_AT_ONCE - len(tokens)
        if self.shapes is not None:
            hidden, tokens = F.pad(hidden, (0, 0, 0, padding)), F.pad(tokens, (0, padding))
        logits = self.head(tokens.new_full([1], request.adapter) if request.adapter else None, hidden)
        return download(with_scores(tokens, logits, round_top(request.options.top_logprobs, logits.shape[1]))[:count])


def _settings_from(table: Tensor, skipped: Tensor, width: int) -> Tensor:
    """[N * width, 5] from `encode_settings`, for the tokens after the first `skipped` [N] draws."""
    draws = table[:, 4:].gather(1, skipped[:, None] + torch.arange(width, device=table.device))
    return torch.cat([table[:, None, :4].expand(-1, width, -1), draws[..., None]], 2).flatten(0, 1)


def _newest_tokens(spans: list[Span], previous: Outputs | None) -> dict[Request, int]:
    """Waits for the last step, if a penalty or a grammar needs its token. The GPU has this step's forward to do."""
    if previous is None or not any(span.request.reads_history for span in spans):
        return {}
    return {span.request: int(rows[0][0]) for span, rows in previous.wait()}
