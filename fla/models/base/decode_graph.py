"""Connects `generate` on this library's models to `fla.runtime.cached_decoding`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fla._compat.torch_internals import tensor_version
from fla.layers.base.mixer import Mixer
from fla.models.base.block import Block
from fla.models.base.cache import Cache
from fla.models.base.decoder import Decoder
from fla.models.base.mtp_head import MTPHead, build_mtp_head, mtp_tensors
from fla.models.base.pretrained import Pretrained
from fla.ops.core.custom_op import infers_on_host
from fla.runtime.cached_decoding import CachedDecoding, IdleGraphs
from fla.runtime.model_guard import ModelClasses
from fla.state.batch import Batch
from fla.state.protocol import StateProvider
from fla.utils.modules import is_unmodified

MODEL_CLASSES = ModelClasses(replayable=(Mixer, Block, Pretrained), containers=(Pretrained,))


class DecodeGraphs(IdleGraphs):
    """The CUDA graphs that a `CausalLM` keeps between calls of `generate`."""

    _mtp: tuple[Any, MTPHead] | None = None

    def clear(self) -> None:
        super().clear()
        self._mtp = None

    def mtp_head(self, model: Any) -> MTPHead:
        """Built again only if the kept tensors have changed."""
        marks = [(x.data_ptr(), tensor_version(x)) for x in mtp_tensors(model).values()]
        known = self._mtp
        if known is None or known[0] != marks:
            known = self._mtp = marks, build_mtp_head(model)
        return known[1]

    @contextmanager
    def attached(self, model: Any, cache: Cache) -> Iterator[None]:
        """Offers the graphs to the one-token calls of `model` on `cache`."""
        decoder: Decoder = model.get_decoder()

        def forward(input_ids: Tensor, batch: Batch, states: StateProvider) -> Tensor:
            return model.lm_head(decoder.run_tokens(input_ids, batch, states))

        def step(caller: nn.Module, input_ids: Tensor | None, attention_mask: Tensor | None) -> Tensor | None:
            if caller is not model or input_ids is None or cache.origin != decoder.cache_origin:
                return None  # the ordinary pass checks a cache that this model has not filled
            logits = decoding.step(input_ids, attention_mask)
            if logits is not None or not _is_bare_on_host(decoder, input_ids):
                return logits
            # `Decoder.forward`, without its output object and the checks that the prompt has passed.
            batch = Batch.from_call(input_ids, attention_mask, cache.get_seq_length(), {})
            if batch.cu_seqlens is not None:
                return None
            with cache.transaction():
                logits = forward(input_ids, batch, cache)
                cache.log_input(input_ids, batch)
            return logits

        decoding = CachedDecoding(model, MODEL_CLASSES, forward, cache, self)
        outer, cache.graph_steps = cache.graph_steps, step
        try:
            yield
        finally:
            cache.graph_steps = outer
            decoding.close()


def _is_bare_on_host(decoder: Decoder, input_ids: Tensor) -> bool:
    """Whether a CPU decodes one token of each row, and nothing watches the call of `decoder`."""
    is_step = input_ids.shape[1:] == (1,) and input_ids.dtype == torch.long
    return is_step and infers_on_host(input_ids) and is_unmodified(decoder)
