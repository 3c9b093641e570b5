"""The softmax layers of a hybrid on packed documents, through transformers' `AttentionInterface` and without a mask."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from fla.interop.patch.indexed import attend_by_document, has_known_indexer
from fla.interop.patch.layout import LAYOUT, Layout
from fla.interop.patch.recipe import Forward, Recipe, by_name, positional_names
from fla.interop.patch.rotary import find_rotary, rotary_forward
from fla.ops.cp.attention import with_earlier_ranks
from fla.ops.softmax.attention import attention
from fla.ops.softmax.kv import Mask, PackedKV

IMPLEMENTATION = "fla_packed"


class _PackedConfig:
    """A config that names our implementation, and carries one call's layout to it."""

    _attn_implementation = IMPLEMENTATION

    def __init__(self, config: Any, layout: Layout, layer: Any) -> None:
        self.wrapped, self.layout, self.layer = config, layout, layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Maps query [B, H, T, K], key [B, H_kv, T, K] and value [B, H_kv, T, V] to [B, T, H, V], and no weights."""
    refused = [name for name in ("softcap", "s_aux", "indices", "position_bias") if kwargs.get(name) is not None]
    if dropout:
        refused.append("attention_dropout")
    if kwargs.get("is_causal") is False:
        refused.append("is_causal=False")
    if kwargs.get("output_attentions"):
        refused.append("output_attentions")
    if refused:
        raise ValueError(f"packed documents cannot be combined with `{refused[0]}` in {type(module).__name__}")
    layout = module.config.layout
    batch = layout.batch_for(module.config.layer, query.device)
    q, k, v = (batch.pack(x.transpose(1, 2)) for x in (query, key, value))
    if layout.cp_context is None:
        kv = PackedKV(k, v, batch.cu_seqlens)
    else:
        kv = with_earlier_ranks(k, v, layout.cp_context, sliding_window)
    o = attention(q, kv, Mask(window=sliding_window), scale=scaling, cu_seqlens=batch.cu_seqlens)
    return batch.unpack(o), None


AttentionInterface.register(IMPLEMENTATION, _attend)


def _uses_interface(module: Any) -> bool:
    """Whether it looks its attention function up by the name in its config."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return "ALL_ATTENTION_FUNCTIONS" in getattr(code, "co_names", ()) and hasattr(module, "config")


def needs_mask(module: Any) -> bool:
    """Whether it is a softmax layer that reads the mask itself, by an unknown indexer or outside the interface."""
    attends = hasattr(module, "is_causal") and hasattr(module, "layer_idx")
    has_other_indexer = hasattr(module, "indexer") and not has_known_indexer(module)
    return attends and (has_other_indexer or not _uses_interface(module))


def find_attention(module: Any, rotary: bool) -> Recipe:
    if not _uses_interface(module):
        return None
    rotation = find_rotary(module) if rotary else None
    return attention_forward, rotation and rotation[1]


@torch.compiler.disable
def _on_documents(module: Any, layout: Layout) -> Any:
    """A shallow copy shares the weights, and leaves the model's config with the implementation that the user chose."""
    layer = copy.copy(module)
    layer.config = _PackedConfig(module.config, layout, module)
    return layer


def attention_forward(original: Forward, rotary_function: str | None) -> Forward:
    inner = original if rotary_function is None else rotary_forward(original, rotary_function)
    names = positional_names(original)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        layout = kwargs.pop(LAYOUT, None)
        if layout is None or not layout.replaces_mask:
            return inner(self, *args, **kwargs)
        if has_known_indexer(self):
            return attend_by_document(inner, self, layout, by_name(names, args, kwargs))
        return inner(_on_documents(self, layout), *args, **kwargs)

    return forward
