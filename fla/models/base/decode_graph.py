"""Connects `generate` on this library's models to the graphs of `fla.runtime`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fla._compat.torch_internals import tensor_version
from fla.layers.base.mixer import Mixer
from fla.models.base.block import Block
from fla.models.base.cache import Cache
from fla.models.base.cpu_passes import CPUPasses
from fla.models.base.decoder import Decoder
from fla.models.base.drafting import length_limits
from fla.models.base.mtp_head import MTPHead, build_mtp_head, mtp_tensors
from fla.models.base.pretrained import Pretrained
from fla.runtime.cached_decoding import CachedDecoding, PooledGraph
from fla.runtime.drafters import Drafter
from fla.runtime.idle_graphs import IdleGraphs
from fla.runtime.model_guard import Fingerprint, ModelClasses
from fla.runtime.prompt_graphs import PromptGraphs, padded_length
from fla.state.batch import Batch
from fla.state.layer_cache import FLALayer
from fla.state.protocol import StateProvider

MODEL_CLASSES = ModelClasses(replayable=(Mixer, Block, Pretrained), containers=(Pretrained,))
_KEPT_STEPS = 3  # each holds a full set of states


class Drafting(NamedTuple):
    """A drafter, with the module that it runs and that module's fingerprint if it has one."""

    drafter: Drafter | None = None
    module: nn.Module | None = None
    fingerprint: Fingerprint | None = None


NO_DRAFTS = Drafting()


class ReadPrompt(NamedTuple):
    """The logits [N, 1, V] after a prompt, and the drafter's states."""

    logits: Tensor
    drafter_layers: list[FLALayer]


class _Prompts(NamedTuple):
    graphs: PromptGraphs
    drafter_fingerprint: Fingerprint | None
    most_tokens: float  # of a padded prompt


def _most_prompt_tokens(model: nn.Module, drafter: nn.Module | None) -> float:
    """0 with a user's mixer or block, whose `replayable` speaks only for one-token steps."""
    kinds = {type(module) for root in (model, drafter) if root is not None for module in root.modules()}
    if any(issubclass(kind, Mixer | Block) and not kind.__module__.startswith("fla.") for kind in kinds):
        return 0
    return min(length_limits(model, drafter).values(), default=math.inf)


class DecodeGraphs:
    """The CUDA graphs that a `CausalLM` keeps between calls of `generate`. A copy has none."""

    def __init__(self) -> None:
        self.steps: IdleGraphs[PooledGraph] = IdleGraphs(_KEPT_STEPS)
        self._prompts: IdleGraphs[_Prompts] = IdleGraphs(2)  # with and without a drafter's module
        self._mtp: tuple[Any, MTPHead] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def clear(self) -> None:
        self.steps.clear()
        self._prompts.clear()
        self._mtp = None

    def mtp_head(self, model: Any) -> MTPHead:
        """Built again only if the kept tensors have changed."""
        marks = [(x.data_ptr(), tensor_version(x)) for x in mtp_tensors(model).values()]
        known = self._mtp
        if known is None or known[0] != marks:
            known = self._mtp = marks, build_mtp_head(model)
        return known[1]

    def read_prompt(
        self,
        model: Any,
        facts: Fingerprint,
        cache: Cache,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        drafting: Drafting = NO_DRAFTS,
    ) -> ReadPrompt | None:
        """Fills an empty `cache` by a replay. Returns None, with nothing done, if the ordinary pass has to run."""
        decoder: Decoder = model.get_decoder()
        if cache.get_seq_length() or cache.batch_size is not None or model.training:
            return None
        if input_ids.ndim != 2 or input_ids.dtype != torch.long:
            return None
        if (padded := padded_length(input_ids, decoder.config.hidden_size)) is None:
            return None
        decoder.check_cache(cache)
        given = Batch.from_call(input_ids, attention_mask, 0, {})

        def decode(tokens: Tensor, batch: Batch, states: StateProvider) -> Tensor:
            hidden = decoder.run_tokens(tokens, batch, states)
            if drafting.drafter is not None:
                drafting.drafter.follow(tokens, hidden, batch, states)
            return hidden

        key = drafting.module is not None
        kept = self._prompts.take(facts, key)
        if kept is None or kept.drafter_fingerprint != drafting.fingerprint:
            most_tokens = _most_prompt_tokens(model, drafting.module)
            kept = _Prompts(PromptGraphs(input_ids.device), drafting.fingerprint, most_tokens)
        result = kept.graphs.read(decode, input_ids, given.mask, padded) if padded <= kept.most_tokens else None
        self._prompts.put(facts, key, kept, input_ids.device)
        if result is None:
            return None
        hidden, layers = result
        logits = model.lm_head(hidden)
        with cache.transaction():
            for index, layer in enumerate(layers[: decoder.cache_slots]):
                cache.layer(index).restore(layer)
            cache.set_origin(decoder.cache_origin)
            cache.log_input(input_ids, given)
        return ReadPrompt(logits, layers[decoder.cache_slots :])

    @contextmanager
    def attached(self, model: Any, cache: Cache) -> Iterator[None]:
        """Offers the graphs to the calls of `model` on `cache` that want only their last token's logits."""
        decoder: Decoder = model.get_decoder()

        def forward(input_ids: Tensor, batch: Batch, states: StateProvider) -> Tensor:
            return model.lm_head(decoder.run_tokens(input_ids, batch, states))

        def replay(input_ids: Tensor, attention_mask: Tensor | None) -> Tensor | None:
            if cache.get_seq_length() == 0 and (facts := decoding.watch(input_ids.device)) is not None:
                prompt = self.read_prompt(model, facts, cache, input_ids, attention_mask)
                return None if prompt is None else prompt.logits
            if cache.origin != decoder.cache_origin:
                return None  # the ordinary pass checks a cache that this model has not filled
            return decoding.step(input_ids, attention_mask)

        def step(caller: Any, input_ids: Tensor | None, attention_mask: Tensor | None) -> Tensor | None:
            if caller is not model or input_ids is None:
                return None
            logits = replay(input_ids, attention_mask)
            if logits is None and (hidden := on_cpu.run(input_ids, attention_mask)) is not None:
                return model.lm_head(hidden)
            return logits

        decoding, on_cpu = CachedDecoding(model, MODEL_CLASSES, forward, cache, self.steps), CPUPasses(decoder, cache)
        outer, cache.graph_steps = cache.graph_steps, step
        try:
            yield
        finally:
            cache.graph_steps = outer
            decoding.close()
