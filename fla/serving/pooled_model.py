"""The model and its drafter on the engine's memory: the pool, the graphs, and the parts that steps are made of."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla.models.base.causal_lm import CausalLM
from fla.models.base.decode_graph import MODEL_CLASSES
from fla.runtime.decode_runner import DecodeRunner
from fla.runtime.device_io import PackedRecord
from fla.runtime.model_guard import ModelGuard
from fla.runtime.token_ring import TokenRing
from fla.serving.determinism import Determinism
from fla.serving.lora import HOOKS_LOCK, Adapters
from fla.serving.pages import Capacity
from fla.serving.scheduler import MOST_PROMPTS, StepLimits
from fla.serving.speculation import Speculator
from fla.serving.step_inputs import PageTable, SpanInputs
from fla.state.batch import Batch
from fla.state.pool import StateLayout, StatePool
from fla.state.protocol import StateProvider
from fla.state.slots import SlotBatch, SlotStates
from fla.state.store import StateStore
from fla.utils.hardware import uses_kernels
from fla.utils.invariance import batch_invariant
from fla.utils.precision import widen


class PooledModel:
    """`sizes` are the keywords of `Capacity.plan`.

    Attributes:
        drafts: The drafts in a step that verifies any, or 0 without speculation.
        ring: Each running request's latest tokens.
        gathers: Whether attention copies out each history at the longest length: in a decode step under True, and in
            a prefill under False.
        seen: With speculation, the tokens that each slot has read. The host learns that a step late.
    """

    def __init__(
        self,
        model: CausalLM,
        prefill_chunk: int,
        cuda_graphs: bool,
        state_dtype: torch.dtype | None,
        speculator: Speculator | None,
        deterministic: bool,
        **sizes: Any,
    ) -> None:
        self.model, self.decoder, self.device = model, model.get_decoder(), model.device
        self.prefill_chunk, self.adapters, self.speculator = prefill_chunk, Adapters(model), speculator
        self.drafter = None if speculator is None else speculator.drafter
        self.drafts = drafts = 0 if self.drafter is None else self.drafter.count
        self.determinism: Determinism | None = None
        kind = self.device.type
        self.autocast = partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        with self.mode():
            layers = self.probe(2).layers
            self._layout = StateLayout(layers, lambda layer: layer.window and layer.window + drafts, state_dtype)
            self.attends = self._layout.attends
            self.capacity = Capacity.plan(self._layout, self.device, **sizes)
            with HOOKS_LOCK:
                self.guard = ModelGuard(model, self.device, MODEL_CLASSES, cuda_graphs)
        if deterministic:
            self.determinism = Determinism.plan(model, self.capacity.running, prefill_chunk, self.capacity.page_size)
        self.shapes = None if self.determinism is None else self.determinism.shapes
        runs_alone = deterministic and self.shapes is None
        self._may_use_graphs = cuda_graphs and not runs_alone and (speculator is None or speculator.is_replayable)

    def allocate(self) -> None:
        """Takes the memory for states."""
        capacity = self.capacity
        with self.mode():
            self.pool = StatePool(self._layout, capacity.slots, capacity.pages, capacity.page_size)
            self.pool.fill(capacity.empty_slot, self._layout.slot)
            self.pool.fill(capacity.spare_slot, self._layout.slot)
            size = 1 if self.drafter is None else max(self.drafter.context, self.drafts + 2)
            self.ring = TokenRing(capacity.spare_slot + 1, size, self.device)
            self.seen = torch.zeros(capacity.spare_slot + 1, dtype=torch.long, device=self.device)
            self._new_page_tables()
            self.gathers = {is_decode: self._probe_gathering(is_decode) for is_decode in (True, False)}
            self.drop_graphs()
        if self.shapes is not None and any(self.gathers.values()):
            raise NotImplementedError("`deterministic=True` needs attention that the kernels can read from its pages")

    def release(self) -> None:
        """Gives back what `allocate` took. No step may run until that is called again."""
        self.pool, self.ring = StatePool(self._layout, slots=0), TokenRing(0, 1, self.device)
        self._new_page_tables()
        self.drop_graphs()
        torch.cuda.empty_cache()  # for other processes; without a GPU it does nothing

    @property
    def limits(self) -> StepLimits:
        tokens, grain = self.prefill_chunk, None
        if self.determinism is not None:
            tokens, grain = self.determinism.step_tokens(tokens), self.determinism.grain
        return StepLimits(tokens, self.gathers[False], self.drafts, grain)

    def _new_page_tables(self) -> None:
        self.decode_pages = PageTable(self.capacity, self.capacity.running, self.device)
        self.prefill_pages = PageTable(self.capacity, MOST_PROMPTS, self.device)

    @contextmanager
    def mode(self) -> Iterator[None]:
        """Autocast as at the start, which gave the pool its dtypes. Inference mode hides copies from `capture`."""
        is_invariant = self.determinism is not None
        with torch.inference_mode(False), torch.no_grad(), self.autocast(), batch_invariant(is_invariant):
            yield

    def drop_graphs(self) -> None:
        replayable = self._may_use_graphs and self.guard.fingerprint.replayable
        self.decodes = DecodeRunner(self.pool, self.device, replayable)
        self.prefills = DecodeRunner(self.pool, self.device, replayable and not self.gathers[False], warns=False)

    @contextmanager
    def changing_adapters(self) -> Iterator[Adapters]:
        factors = self.adapters.factors
        try:
            yield self.adapters
        finally:
            if self.adapters.factors is not factors:
                self.drop_graphs()

    def probe(self, tokens: int) -> StateStore:
        """The cache after an empty sequence and one of `tokens` tokens."""
        store, cu_seqlens = StateStore(), torch.tensor([0, 0, tokens], device=self.device)
        with self.mode():
            self.forward(None, cu_seqlens.new_zeros(1, tokens), Batch(1, tokens, cu_seqlens, documents=True), store)
        return store

    def _probe_gathering(self, is_decode: bool) -> bool:
        """Whether the cost of a decode step, or of a prefill, follows the longest history. It runs on padding."""
        if not (self.attends and uses_kernels(torch.empty(0, dtype=self.model.dtype, device=self.device))):
            return self.attends
        length = 1 if is_decode else 2
        inputs = PackedRecord(SpanInputs.of([], self.capacity, 1, 1)._replace(cu_seqlens=[0, length]), self.device)
        x = inputs.unpack(inputs.buffer)
        batch = Batch(1, 1) if is_decode else Batch(1, length, x.cu_seqlens, documents=True)
        pages = self.decode_pages.new([], 1, length)
        states = SlotStates(self.pool, SlotBatch(batch, x.seen, length, x.sources, x.targets, pages))
        self.forward(None, x.seen.new_zeros(1, length), batch, states)
        return states.gathers_history

    def forward(self, adapters: Tensor | None, tokens: Tensor, batch: Batch, states: StateProvider) -> Tensor:
        """The hidden states [tokens, D]. `adapters` has a number for each token, or for each row."""
        with self.adapters.applied(adapters):
            hidden = self.decoder.run_tokens(tokens, batch, states)
        if self.drafter is not None:
            self.drafter.follow(tokens, hidden, batch, states)
        return hidden.flatten(0, 1)

    def head(self, adapters: Tensor | None, hidden: Tensor) -> Tensor:
        """The logits. In deterministic mode they are float32, as they are once any request's rules have run."""
        with self.adapters.applied(adapters, self.model.lm_head):
            logits = self.model.lm_head(hidden)
        return logits if self.determinism is None else widen(logits)

    def keep_tokens(self, slots: Tensor, seen: Tensor, tokens: Tensor, accepted: Tensor | int = 1) -> None:
        """Notes the `tokens` [N, T] that a call has chosen after `seen` [N] others, as the next step's input."""
        self.ring.write(slots, seen, tokens)
        if self.drafter is not None:
            self.seen.index_copy_(0, slots, seen + accepted)
