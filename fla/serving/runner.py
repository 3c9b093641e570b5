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
from fla.runtime.model_guard import fingerprint
from fla.serving.graphs import Graphs, bucket, to_device
from fla.serving.lora import Adapters
from fla.serving.pages import SPARE_PAGE
from fla.state.pool import Layout, Pools
from fla.serving.request import Span
from fla.serving.sampler import log_probabilities, sample
from fla.serving.scheduler import MOST_PROMPTS, Plan
from fla.state.slots import PooledStates
from fla.state.batch import Batch
from fla.state.protocol import StateProvider
from fla.state.store import StateStore
from fla.utils.tree import map_tensors

_LEAST_ROWS, _LEAST_TOKENS, _LEAST_HISTORY = 8, 128, 256  # of a graph
_SCORED_AT_ONCE = 512  # positions of a prompt, whose logits would not fit together


class Record(NamedTuple):
    """What a request asked to know of the positions of one span."""

    span: Span
    hidden: Tensor | None
    logprobs: Tensor | None


class Outputs(NamedTuple):
    """On their way to the host until `arrival` has happened."""

    spans: list[Span]
    tokens: Tensor
    logprobs: Tensor | None
    records: list[Record]
    arrival: Any


class Runner:
    def __init__(self, model: CausalLM, prefill_chunk: int, cuda_graphs: bool, *sizes: Any) -> None:
        """`sizes` are those of `Layout.capacity`."""
        self.model, self.decoder, self.device = model, model.get_decoder(), model.device
        self.prefill_chunk, self.cuda_graphs, self.adapters = prefill_chunk, cuda_graphs, Adapters(model)
        kind = self.device.type
        self.autocast = partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        self.falls_back = False
        with self.mode():
            self.layout = Layout(self.probe(2).layers)
            self.capacity = self.layout.capacity(self.device, *sizes)
            self.pools = Pools(self.layout, self.capacity, self.device)
            self.drop_graphs()
            self._capture_ahead()

    @contextmanager
    def mode(self) -> Iterator[None]:
        """Autocast as at the start, which gave the pools their dtypes. Inference mode hides copies from `capture`."""
        with torch.inference_mode(False), torch.no_grad(), self.autocast():
            yield

    def drop_graphs(self) -> None:
        replayable = self.cuda_graphs and fingerprint(self.model, self.device) is not None
        self.decodes = Graphs(self.device, replayable)
        self.prefills = Graphs(self.device, replayable and not self.layout.attends, quiet=True)

    def _capture_ahead(self) -> None:
        """The common shapes, on padding alone. The largest comes first, and the others reuse its memory."""
        for graphs, run, most, least in (
            (self.decodes, self._decode, self.capacity.running, _LEAST_ROWS),
            (self.prefills, self._prefill, self.prefill_chunk, _LEAST_TOKENS),
        ):
            for size in sorted({min(bucket(n + 1, least), most) for n in range(0, most, least)}, reverse=True):
                if graphs.enabled:
                    run([], size)

    def probe(self, tokens: int) -> StateStore:
        """The cache after an empty sequence and one of `tokens` tokens."""
        store, bounds = StateStore(), torch.tensor([0, 0, tokens], device=self.device)
        with self.mode():
            self._forward(bounds.new_zeros(1, tokens), Batch(1, tokens, bounds, documents=True), store, None)
        return store

    def launch(self, plan: Plan) -> Outputs | None:
        spans = plan.decodes + plan.prefills
        if not spans:
            return None
        with self.mode():
            self.pools.copy(plan.moves)
            parts = [self._decode(plan.decodes)] if plan.decodes else []
            parts += [self._prefill(plan.prefills)] if plan.prefills else []
            self.pools.copy(plan.snapshots)
            hidden = torch.cat(parts) if len(parts) > 1 else parts[0]
            ends = list(accumulate(span.end - span.start for span in spans))
            records = [self._record(s, hidden[:end]) for s, end in zip(spans, ends, strict=True) if s.request.records]
            if plan.prefills:
                hidden = hidden[to_device(array("q", [end - 1 for end in ends]), self.device)]
            logits = self._head(hidden, [span.request.adapter for span in spans])
            tokens = sample(logits, spans)
            count = len(spans) - (not spans[-1].samples)  # their rows are the first, in this order
            self.pools.tokens[:count] = tokens[:count]
            scores = log_probabilities(logits, tokens) if any(s.request.options.logprobs for s in spans) else None
            tokens, scores = map_tensors(_to_host, (tokens, scores))
        arrival = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None
        return Outputs(spans, tokens, scores, records, arrival)

    def _decode(self, spans: list[Span], rows: int = 0) -> Tensor:
        rows, longest = rows or len(spans), self._longest(spans)
        if self.decodes.enabled:
            rows, longest = min(bucket(rows, _LEAST_ROWS), self.capacity.running), bucket(longest, _LEAST_HISTORY)
            self.pools.rewind(len(spans), rows)
        padding, adapters = [0] * (rows - len(spans)), [span.request.adapter for span in spans]
        values = array("q", [span.start for span in spans] + padding + adapters + padding)
        values += self._page_table(spans, rows, longest)
        key = (rows, longest, any(adapters))
        return self.decodes.run(key, values, partial(self._run_decode, *key), lambda: self.falls_back)[: len(spans)]

    def _run_decode(self, rows: int, longest: int, adapted: bool, values: Tensor) -> Tensor:
        before, adapters, table = values.tensor_split([rows, 2 * rows])
        states = PooledStates(self.pools, self.pools.first(rows), Batch(rows, 1), before, table.view(rows, -1), longest)
        hidden = self._forward(self.pools.tokens[:rows, None], states.batch, states, adapters if adapted else None)
        self.falls_back = states.finish()
        return hidden

    def _prefill(self, spans: list[Span], length: int = 0) -> Tensor:
        tokens, adapters = array("q"), array("q")
        for request, start, end, *_ in spans:
            tokens += request.tokens[start:end]
            adapters += array("q", [request.adapter]) * (end - start)
        length, count, longest = length or len(tokens), len(spans), self._longest(spans)
        if self.prefills.enabled:
            length = min(bucket(length, _LEAST_TOKENS), self.prefill_chunk)
            few = min(max(4, length // 512), MOST_PROMPTS)  # a padding prompt still has its state copied
            count = few if count <= few else MOST_PROMPTS
        unused, spare = array("q", [0]) * (length - len(tokens)), count - len(spans)
        values = tokens + unused + adapters + unused
        values.extend(accumulate([0, *(span.end - span.start for span in spans), *[0] * spare]))
        values.extend([span.start for span in spans] + [0] * spare)
        values.extend([span.source for span in spans] + [self.capacity.empty_row] * spare)
        values.extend([span.target for span in spans] + [self.capacity.spare_row] * spare)
        values += self._page_table(spans, count, longest)
        fresh = self.layout.attends and not any(span.start for span in spans)
        key = (length, count, longest, fresh, any(span.request.adapter for span in spans))
        return self.prefills.run(key, values, partial(self._run_prefill, *key), lambda: self.falls_back)[: len(tokens)]

    def _run_prefill(self, length: int, count: int, longest: int, fresh: bool, adapted: bool, values: Tensor) -> Tensor:
        parts = values.tensor_split(list(accumulate([length, length, count + 1, count, count, count])))
        tokens, adapters, bounds, before, sources, targets, table = parts
        batch = Batch(1, length, bounds.clone(), documents=True)  # aligned, so that kernels compile once
        states = PooledStates(
            self.pools, self.pools.gather(sources), batch, before, table.view(count, -1), longest, fresh
        )
        hidden = self._forward(tokens[None], batch, states, adapters if adapted else None)
        self.pools.scatter(targets, [layer.next.state for layer in states.layers])
        self.falls_back = states.finish()
        return hidden

    def _longest(self, spans: list[Span]) -> int:
        return max((span.end for span in spans), default=1) if self.layout.attends else 0

    def _page_table(self, spans: list[Span], rows: int, longest: int) -> array:
        width = self.capacity.pages_for(longest)
        table = array("q", [SPARE_PAGE]) * (rows * width)
        for row, span in enumerate(spans if width else ()):
            pages = span.request.pages[:width]
            table[row * width : row * width + len(pages)] = array("q", pages)
        return table

    def _forward(self, tokens: Tensor, batch: Batch, states: StateProvider, adapters: Tensor | None) -> Tensor:
        with self.adapters.applied(adapters):
            return self.decoder.run_tokens(tokens, batch, states).flatten(0, 1)

    def _head(self, hidden: Tensor, adapters: list[int]) -> Tensor:
        head = self.model.lm_head
        with self.adapters.applied(to_device(array("q", adapters), self.device) if any(adapters) else None, head):
            return head(hidden)

    def _record(self, span: Span, hidden: Tensor) -> Record:
        """The span's positions are the last of `hidden`."""
        request, hidden, scores = span.request, hidden[span.start - span.end :], None
        following = request.tokens[span.start + 1 : min(span.end + 1, request.prompt_length)]
        if request.options.prompt_logprobs and following:
            targets = to_device(following, self.device).split(_SCORED_AT_ONCE)
            pieces = zip(hidden[: len(following)].split(_SCORED_AT_ONCE), targets, strict=True)
            scores = torch.cat([log_probabilities(self._head(x, [request.adapter] * len(x)), y) for x, y in pieces])
        return Record(span, *map_tensors(_to_host, (hidden if request.options.hidden_states else None, scores)))


def _to_host(x: Tensor) -> Tensor:
    return x.to("cpu", non_blocking=x.is_cuda)
