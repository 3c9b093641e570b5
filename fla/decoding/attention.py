"""The fused step of softmax attention."""

from typing import Any

import torch
from torch import Tensor

from fla.decoding.parts import read_norm
from fla.decoding.step import Step
from fla.kernels.decoding.attention import Rotary, append
from fla.kernels.decoding.norm import NO_NORM, Norm, normalize
from fla.layers.attn import Attention
from fla.modules.rotary import RotaryEmbedding
from fla.modules.scaled_rotary import ScaledRotaryEmbedding
from fla.ops.softmax.attention import attention as attend
from fla.ops.softmax.kv import Mask, PagedKV

_WIDEST_HEAD = 256  # that the attention kernel reads from pages in every dtype
_rotaries: dict[tuple[Any, ...], Rotary] = {}  # never emptied, since graphs read these few numbers


def attention(layer: Attention, step: Step) -> Tensor | None:
    """Returns None, with nothing done, if the kernels cannot stand in for the layer."""
    state, norms = step.state, _read_norms(layer, step.x)
    if norms is None or layer.head_dim > _WIDEST_HEAD or not _is_known(layer.rotary):
        return None
    if any(store.dtype != step.x.dtype for store in state.kv_cache):
        return None
    state.check_window(layer.window_size)
    gates = () if layer.g_proj is None else (layer.g_proj,)
    q, k, v, *gate = step.project_input(layer.q_proj, layer.k_proj, layer.v_proj, *gates)
    if layer.norm_spans_heads:
        q, k, norms = normalize(q, norms[0]), normalize(k, norms[1]), (NO_NORM, NO_NORM)
    keys, values = (store.unflatten(2, (-1, layer.head_dim)) for store in state.kv_cache)
    rotary = None if layer.rotary is None else _read_rotary(layer.rotary, q.device)
    pages = state.call.page_table if state.ring_size is None else None
    q, table, lengths = append(
        q, k, v, norms, rotary, layer.query_scale, keys, values, state.call.seen, step.slots, pages
    )
    o = attend(q, PagedKV(keys, values, table, lengths), Mask(window=layer.window_size)).flatten(2).flatten(0, 1)
    return step.project_output(layer.o_proj, o, Norm("none", gate=gate[0], gating="sigmoid") if gate else NO_NORM)


def _read_norms(layer: Attention, x: Tensor) -> tuple[Norm, Norm] | None:
    if layer.q_norm is None and layer.k_norm is None:
        return NO_NORM, NO_NORM
    q, k = read_norm(layer.q_norm, x), read_norm(layer.k_norm, x)
    if q is None or k is None or q.weight is None or k.weight is None or q.bias is not None or k.bias is not None:
        return None
    are_alike = (q.kind, q.eps, q.weight.dtype) == (k.kind, k.eps, k.weight.dtype)
    return (q, k) if are_alike and q.kind != "layer" else None


def _is_known(rotary: RotaryEmbedding | None) -> bool:
    if rotary is None:
        return True
    is_own = type(rotary) in (RotaryEmbedding, ScaledRotaryEmbedding) and not any(map(callable, vars(rotary).values()))
    return is_own and rotary.scale_base is None and not rotary.interleaved


def _read_rotary(rotary: RotaryEmbedding, device: torch.device) -> Rotary:
    scaling = (rotary.rope_type, *rotary.scaling.items()) if isinstance(rotary, ScaledRotaryEmbedding) else ()
    key = (device, rotary.dim, rotary.base, *scaling)
    if key not in _rotaries:
        found = Rotary(*rotary.frequencies(device))
        if device.type == "cuda":  # other streams may read it next
            torch.cuda.current_stream(device).synchronize()
        _rotaries.setdefault(key, found)
    return _rotaries[key]
