"""A hybrid's decoder and blocks, which bring each call's layout to the mixers and the softmax layers."""

import copy
from collections.abc import Container
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fla.interop.patch.attention import attention_forward
from fla.interop.patch.indexed import ngram_forward
from fla.interop.patch.layers import add_and_norm, norm_and_input, residual_mlp
from fla.interop.patch.layout import (
    BOUNDARIES,
    CACHE_NAMES,
    LAYOUT,
    Layout,
    document_starts,
    find_cache,
    is_padding_mask,
    read_layout,
)
from fla.interop.patch.loss import fused_forward
from fla.interop.patch.mixers import mixer_forward
from fla.interop.patch.recipe import (
    Forward,
    Recipe,
    builder_of,
    by_name,
    is_from_transformers,
    positional_names,
    takes_keywords,
)
from fla.models.base.loss import IGNORED

_MIXERS_WITHOUT_CONVOLUTION = ("MiniMaxLightningAttention", "RwkvSelfAttention", "xLSTMLayer")
_FOR_ATTENTION = ("position_embeddings", "position_ids", "use_cache")
_PRE_NORM_BLOCKS = ("Qwen3NextDecoderLayer", "Qwen3_5DecoderLayer", "Qwen3_5MoeDecoderLayer")


def find_decoder(model: PreTrainedModel) -> Any:
    """Returns a hybrid's text model, which takes the tokens and holds the blocks, or None if `model` is no hybrid."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and not module.can_generate():
            blocks = [child for child in module.children() if isinstance(child, nn.ModuleList)]
            mixes = any(is_mixer(part) for stack in blocks for part in stack.modules())
            if mixes and "input_ids" in positional_names(type(module).forward):
                return module
    return None


def is_mixer(module: nn.Module) -> bool:
    """Whether it mixes tokens by a convolution or a recurrence, which no attention mask can stop at a boundary."""
    if hasattr(module, "base_layer") or isinstance(module, nn.ModuleDict):  # the inside of one of PEFT's adapters
        return False
    convolves = any(isinstance(getattr(child, "base_layer", child), nn.Conv1d) for child in module.children())
    return convolves or type(module).__name__ in _MIXERS_WITHOUT_CONVOLUTION


def _tokens(given: dict[str, Any]) -> Tensor | None:
    return given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]


def outer_forward(original: Forward, head: str | None) -> Forward:
    """The model around the decoder, which has the labels. With the name of its `head`, its loss is fused too."""
    names, inner = positional_names(original), original if head is None else fused_forward(original, head)
    passes_layout = takes_keywords(original)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = by_name(names, args, kwargs)
        x, layout = _tokens(given), given.get(LAYOUT)
        if (
            layout is None
            and x is not None
            and any(given.get(name) is not None for name in (*BOUNDARIES, "cp_context"))
        ):
            layout = read_layout(x, given)
        if layout is None or not layout.batch.documents:
            return inner(self, **given)
        if not passes_layout:
            raise _cannot_pack(type(self).__name__)
        labels = given.get("labels")
        if self.can_generate() and labels is not None and labels.shape == (layout.batch.rows, layout.batch.length):
            # A document's first token is no target for the document before it.
            starts = document_starts(layout.batch).to(labels.device)
            given["labels"] = labels.masked_fill(starts, given.get("ignore_index", IGNORED))
        output = inner(self, **given | {LAYOUT: layout})
        _check_readers(self, layout, (decoder_forward,))
        return output

    return forward


def decoder_forward(original: Forward, has_our_mixers: bool, obstacle: str | None, has_indexer: bool) -> Forward:
    """`obstacle` names a part that cannot keep documents apart."""
    names = positional_names(original)
    passes_layout = has_our_mixers and takes_keywords(original)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = by_name(names, args, kwargs)
        x = _tokens(given)
        if x is None:
            return original(self, **given)  # which says what is missing
        layout = given.pop(LAYOUT, None) or read_layout(x, given)
        if not layout.batch.documents:
            return original(self, **given, **({LAYOUT: layout} if passes_layout else {}))
        layout.note_reader(self)
        if obstacle is not None or not passes_layout:
            raise _cannot_pack(obstacle or type(self).__name__)
        mask = given.get("attention_mask")
        if mask is None or is_padding_mask(mask):
            # transformers takes these masks as finished, so it builds none of T x T.
            if has_indexer:
                given["attention_mask"] = dict.fromkeys(self.config.layer_types)
            else:
                given["attention_mask"] = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=x.device)
            layout.replaces_mask = True
        elif has_indexer:
            raise _cannot_pack("an indexer under an `attention_mask` that is not [B, T]")
        output = original(self, **given | {"use_cache": False, LAYOUT: layout})
        readers = (mixer_forward, ngram_forward)
        _check_readers(self, layout, (*readers, attention_forward) if layout.replaces_mask else readers)
        return output

    return forward


def _check_readers(model: nn.Module, layout: Layout, builders: tuple[Forward, ...]) -> None:
    """Some models and blocks do not hand their keywords on, so each part patched by `builders` must have been told."""
    for module in () if torch.compiler.is_compiling() else model.modules():
        if builder_of(module) in builders and id(module) not in layout.readers:
            raise _cannot_pack(f"{type(module).__name__}, which this release of transformers does not tell of them,")


def _cannot_pack(part: str) -> ValueError:
    return ValueError(
        f"the input holds packed documents (by `position_ids`, `cu_seq_lens_q` or `seq_idx`), but {part} cannot keep "
        "them apart: put each document in a row of its own"
    )


def find_block(module: Any, mixers: Container[nn.Module]) -> Recipe:
    """`mixers` are the ones that will be patched."""
    children = dict(module.named_children())
    ours = [name for name, child in children.items() if child in mixers]
    if is_from_transformers(module) and type(module).__name__ in _PRE_NORM_BLOCKS:
        rest = set(children) - {"input_layernorm", "post_attention_layernorm", "mlp"}
        if len(children) == 4 and (rest == {"self_attn"} or rest == set(ours) == {"linear_attn"}):
            return _pre_norm_forward, *rest
    return (_relay_forward, *ours) if ours else None


def _relay_forward(original: Forward, *mixers: str) -> Forward:
    """Any block, which in older releases does not hand its keywords on: a shallow copy's mixers get the layout."""
    takes_all = takes_keywords(original)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        layout = kwargs.get(LAYOUT) if takes_all else kwargs.pop(LAYOUT, None)
        if layout is None or layout.batch.cu_seqlens is None or torch.compiler.is_compiling():
            return original(self, *args, **kwargs)
        block = copy.copy(self)
        for name in mixers:
            vars(block)[name] = partial(getattr(self, name), **{LAYOUT: layout})
        return original(block, *args, **kwargs)

    return forward


def _pre_norm_forward(original: Forward, mixer: str) -> Forward:
    """Qwen's block with the first residual sum inside the second norm."""
    names = positional_names(original)
    block_cache = next(name for name in names if name in CACHE_NAMES)
    mixer_cache = "cache" if block_cache == "cache" else "cache_params"

    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        given = by_name(names, args, kwargs)
        x, cache = given.pop("hidden_states"), find_cache(given)
        given = {name: value for name, value in given.items() if name not in CACHE_NAMES}
        given.setdefault("attention_mask", None)
        normed, x = norm_and_input(self.input_layernorm, x)
        if mixer == "self_attn":
            y = self.self_attn(hidden_states=normed, **given, **{block_cache: cache})[0]
        else:
            given = {name: value for name, value in given.items() if name not in _FOR_ATTENTION}
            y = self.linear_attn(hidden_states=normed, **given, **{mixer_cache: cache})
        if (fused := residual_mlp(self.post_attention_layernorm, self.mlp, y, x)) is not None:
            return fused
        normed, x = add_and_norm(self.post_attention_layernorm, y, x)
        y = self.mlp(normed)
        return x + (y[0] if isinstance(y, tuple) else y)  # transformers 4 returns the router's logits too

    return forward
