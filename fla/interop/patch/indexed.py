"""Packed documents in the parts that Qwen4 and GLM-5 add: attention with an indexer, and n-gram embeddings.

Both keep transformers' code. They get the documents in a layout in which none can reach another.
"""

import inspect
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from fla.interop.patch.layout import BOUNDARIES, LAYOUT, Layout
from fla.interop.patch.recipe import Forward, Recipe, by_name, is_from_transformers, positional_names
from fla.ops.cp.comm import preceding
from fla.state.batch import Batch, locate_tokens

_ATTENTION = ("Qwen4TextAttention", "Qwen4MoeTextAttention", "Qwen4ExpTextAttention", "Glm5NextTextAttention")
_NGRAM_LAYERS = ("Qwen4MoeTextPLELayer", "Qwen4ExpTextPLELayer")
_ABOUT_THE_PACK = (*BOUNDARIES, "cu_seq_lens_k", "max_length_q", "max_length_k")


class _Documents(NamedTuple):
    """A call's documents in one row. Under context parallelism the first starts with tokens of earlier ranks."""

    batch: Batch
    tensors: list[Tensor]  # each [1, T, ...]
    bounds: list[int]
    fetched: int

    def restore(self, y: Tensor) -> Tensor:
        """Takes a result [1, T, ...] back to the layout of the call."""
        return self.batch.unpack(y[:, self.fetched :])


def _gather(module: Any, layout: Layout, tensors: list[Tensor], reach: int | None) -> _Documents:
    """`tensors` are [B or 1, T, ...]. An output of `module` depends on `reach` earlier tokens, or on all."""
    batch = layout.batch_for(module, tensors[0].device)
    tensors = [batch.pack(x.expand(batch.rows, *x.shape[1:])) for x in tensors]
    own = tensors[0].shape[1]
    if layout.cp_context is not None:
        tensors = [torch.cat([preceding(x, layout.cp_context, reach), x], 1) for x in tensors]
    fetched = tensors[0].shape[1] - own
    ends = {end + fetched for end in (*batch.host_cu_seqlens, own) if end > 0}
    return _Documents(batch, tensors, [0, *sorted(ends)], fetched)


def has_known_indexer(module: Any) -> bool:
    return is_from_transformers(module) and type(module).__name__ in _ATTENTION


@torch.compiler.disable
def attend_by_document(forward: Forward, module: Any, layout: Layout, given: dict[str, Any]) -> tuple[Any, ...]:
    """Calls an attention layer once for each document, since its indexer groups keys from a sequence's start."""
    if given.get("output_attentions"):
        raise ValueError(f"packed documents cannot be combined with `output_attentions` in {type(module).__name__}")
    shared = {name: value for name, value in given.items() if name not in _ABOUT_THE_PACK}
    documents = _gather(module, layout, [given["hidden_states"], *(given.get("position_embeddings") or ())], None)
    lengths = [end - start for start, end in pairwise(documents.bounds)]
    results = []
    for number, (x, *tables) in enumerate(zip(*(x.split(lengths, 1) for x in documents.tensors), strict=True)):
        own = {"hidden_states": x, "attention_mask": _mask_for(module, x)}
        if tables:
            own["position_embeddings"] = tuple(tables)
        if given.get("prev_topk_indices") is not None:
            own["prev_topk_indices"] = given["prev_topk_indices"][number]
        results.append(forward(module, **shared | own))
    outputs, _, *choices = zip(*results, strict=True)
    # GLM hands the chosen keys on to later layers. Only this function reads them, so they stay apart.
    handed_on = [None if by_document[0] is None else by_document for by_document in choices]
    return documents.restore(torch.cat(outputs, 1)), None, *handed_on


def _mask_for(module: Any, x: Tensor) -> Any:
    """Returns the mask that the model would build for the one unpadded sequence `x` [1, T, D]."""
    file = inspect.unwrap(type(module).forward).__globals__
    sequence: dict[str, Any] = {"config": module.config, "inputs_embeds": x, "attention_mask": None}
    if "create_compression_mask" in file:
        return masking_utils.create_compression_mask(**sequence)
    if "create_causal_mask" in file:  # Qwen4 in older releases
        return masking_utils.create_causal_mask(**sequence, past_key_values=None, allow_is_causal_skip=False)
    return torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)  # GLM in older releases


def find_ngram_layer(module: Any) -> Recipe:
    return (ngram_forward,) if is_from_transformers(module) and type(module).__name__ in _NGRAM_LAYERS else None


def ngram_forward(original: Forward) -> Forward:
    names = positional_names(original)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        layout = kwargs.pop(LAYOUT, None)
        if layout is None or not layout.batch.documents:
            return original(self, *args, **kwargs)
        given = {name: x for name, x in by_name(names, args, kwargs).items() if name not in _ABOUT_THE_PACK}
        return _with_gaps(original, self, layout, given)

    return forward


@torch.compiler.disable
def _with_gaps(forward: Forward, layer: Any, layout: Layout, given: dict[str, Any]) -> Tensor:
    """Pads between the documents. One call for each would make as many gradients of a table of many gigabytes."""
    gap, embedding = max(layer.short_conv_state_len, 1), layer.ple_embedding
    documents = _gather(layer, layout, [given["hidden_states"], given["input_ids"]], gap + embedding.context_len)
    x, ids = documents.tensors
    sequence, _ = locate_tokens(torch.tensor(documents.bounds, device=x.device), x.shape[1])
    places = torch.arange(x.shape[1], device=x.device) + gap * sequence
    length = x.shape[1] + gap * (len(documents.bounds) - 2)

    def spread(values: Tensor, filler: int) -> Tensor:
        return values.new_full((1, length, *values.shape[2:]), filler).index_copy(1, places, values)

    padded = {
        "hidden_states": spread(x, 0),
        "input_ids": spread(ids, embedding.eos_token_id),  # no n-gram reaches back past this token
        "conv_mask": spread(torch.ones_like(ids), 0),
    }
    return documents.restore(forward(layer, **given | padded).index_select(1, places))
