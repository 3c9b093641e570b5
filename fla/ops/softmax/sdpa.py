"""PyTorch's fused attention kernels, for q [B, T, H, d] and k and v [B, S, H_kv, d]. k may have fewer heads than v."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fla._compat import torch_internals
from fla.ops.core.custom_op import may_be_differentiated
from fla.utils.hardware import is_on_host
from fla.utils.precision import widen

# cuDNN plans anew for every key length, which a growing cache would pay at every token.
_UNPLANNED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def is_asked_for_math(*tensors: Tensor | None) -> bool:
    """Whether the caller has left SDPA only its math backend, which is how PyTorch's users get higher derivatives."""
    backends = torch.backends.cuda
    if torch.compiler.is_compiling() or backends.flash_sdp_enabled() or backends.mem_efficient_sdp_enabled():
        return False
    return not backends.cudnn_sdp_enabled() and may_be_differentiated(*tensors)


def fused(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None, causal: bool = False, scale: float | None = None
) -> Tensor:
    # Only some kernels take grouped heads, and the fallback holds all scores.
    grouped = is_on_host(q) and k.shape[2] == v.shape[2] < q.shape[2] and not may_be_differentiated(q, k, v)
    if not grouped:
        k, v = (x if x.shape[2] == q.shape[2] else x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    keys, values = q.shape[3], v.shape[3]
    if keys % 8 or values % 8 or (q.is_cpu and keys != values):  # nor do they take every width
        width, scale = -(-max(keys, values) // 8) * 8, keys**-0.5 if scale is None else scale
        q, k, v = (F.pad(x, (0, width - x.shape[3])) for x in (q, k, v))
    q, k, v = ((x if x.stride(3) == 1 else x.contiguous()).transpose(1, 2) for x in (q, k, v))
    if grouped:  # a CPU is faster where each head's keys lie together
        k, v = k.contiguous(), v.contiguous()
    o = F.scaled_dot_product_attention(q, k, v, visible, is_causal=causal, scale=scale, enable_gqa=grouped)
    o = o.transpose(1, 2)
    return o if o.shape[3] == values else o[..., :values]


def attend_visible(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float | None = None) -> Tensor:
    """A few queries under a mask [B or 1, T, S], or one with an axis of 1, H_kv or H heads before T.

    Grouped heads become more queries, so the keys are not copied. A query that sees nothing gives 0.
    """
    length, heads, group = q.shape[1], q.shape[2], q.shape[2] // v.shape[2]
    q = q.unflatten(2, (-1, group)).transpose(2, 3).flatten(1, 2)
    if visible is not None:
        visible = visible[:, None] if visible.ndim == 3 else visible
        visible = visible.unflatten(1, (-1, group if visible.shape[1] == heads else 1)).transpose(2, 3)
        visible = visible.expand(-1, -1, -1, group, -1).flatten(2, 3)
    with nullcontext() if q.is_cpu or is_asked_for_math(q, k, v) else sdpa_kernel(_UNPLANNED):
        return fused(q, k, v, visible, scale=scale).unflatten(1, (length, group)).transpose(2, 3).flatten(2, 3)


def attend_to_all(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """`attend_visible` on a CPU, for one query that sees every key, and k and v of one shape."""
    o = F.scaled_dot_product_attention(
        q.reshape(q.shape[0], k.shape[2], -1, q.shape[3]), k.transpose(1, 2), v.transpose(1, 2), scale=scale
    )
    return o.reshape(q.shape)


def can_attend_in_two_parts(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether `attend_in_two_parts` takes these tensors, which are on the CPU."""
    has_kernel = torch_internals.cpu_attention_with_log_sums is not None
    return has_kernel and k.shape == v.shape and k.shape[1] > q.shape[1] and not may_be_differentiated(q, k, v)


def attend_in_two_parts(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Causal attention after a history, with no mask: to the history and to the queries' own keys, then merged."""
    attend, past, group = torch_internals.cpu_attention_with_log_sums, k.shape[1] - q.shape[1], q.shape[2] // k.shape[2]
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    as_queries = q.view(*k.shape[:2], -1, q.shape[3])  # grouped heads then share each tile of keys
    old, old_log_sums = attend(as_queries, k[:, :, :past], v[:, :, :past], scale=scale)
    own_keys, own_values = (x[:, :, past:].repeat_interleave(group, 1) for x in (k, v))
    new, new_log_sums = attend(q, own_keys, own_values, is_causal=True, scale=scale)
    share = (old_log_sums.reshape(new_log_sums.shape) - new_log_sums).sigmoid()[..., None]
    return torch.lerp(widen(new), widen(old.reshape(new.shape)), share).to(q.dtype).transpose(1, 2)
