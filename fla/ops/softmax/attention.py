"""The entry point of softmax attention, over dense, packed and paged keys."""

from torch import Tensor

from fla.ops.core.arguments import autocast
from fla.ops.core.custom_op import may_carry_tangents
from fla.ops.core.higher_derivatives import twice_differentiable
from fla.ops.softmax import torch_backend, triton_backend
from fla.ops.softmax.checks import check_attention
from fla.ops.softmax.kv import KV, DenseKV, Mask, PackedKV, PagedKV
from fla.ops.softmax.sdpa import is_asked_for_math
from fla.ops.softmax.varlen import resolved_scale


def attention(
    q: Tensor,
    kv: KV,
    mask: Mask,
    *,
    scale: float | None = None,
    gate: Tensor | None = None,
    sink: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Softmax attention of each sequence's last tokens over its keys.

    Args:
        q: [N, T, H, K], or [1, T, H, K] if packed. H is a multiple of the keys' heads.
        kv: The keys and values, the queries' own included.
        mask: The keys that each query sees.
        scale: Multiplies q . k. The default is K ** -0.5.
        gate: Log forget gates, laid out like the keys: [..., H]. The logit of query t and key s gains
            `gate[s + 1] + ... + gate[t]`.
        sink: [H]. One more logit for each head, which has no value.
        cu_seqlens: Integers [N + 1] that cut packed queries into sequences. A `PackedKV` lends its own by default.

    Returns:
        [N or 1, T, H, V] in the dtype of q. It is 0 for padding, and for any query that sees no key.
    """
    if not isinstance(kv, (DenseKV, PackedKV, PagedKV)):
        raise TypeError(f"`kv` must be a DenseKV, PackedKV or PagedKV, got {type(kv).__name__}")
    q, keys, values = autocast(q, kv.keys, kv.values)
    if keys is not kv.keys or values is not kv.values:
        kv = kv._replace(keys=keys, values=values)
    check_attention(q, kv, mask, gate, sink, cu_seqlens)
    inputs = (q, kv, mask, resolved_scale(scale, q), gate, sink, cu_seqlens)
    is_plain = mask.causal and gate is None and sink is None and cu_seqlens is None
    if (is_plain and _is_full_triangle(q, kv, mask)) or not triton_backend.supports(q, kv, gate, sink):
        return torch_backend.attend(*inputs)
    if gate is None and sink is None:  # the PyTorch path is SDPA, whose fused kernels have only first derivatives too
        return (torch_backend if is_asked_for_math(q, keys, values) else triton_backend).attend(*inputs)
    if may_carry_tangents():
        return torch_backend.attend(*inputs)
    return twice_differentiable(triton_backend.attend(*inputs), torch_backend.attend, *inputs)


def _is_full_triangle(q: Tensor, kv: KV, mask: Mask) -> bool:
    """Whether each query sees all earlier tokens of its batch entry, the case that SDPA is fastest at."""
    if not isinstance(kv, DenseKV) or kv.lengths is not None or q.shape[1] != kv.keys.shape[1]:
        return False
    return mask.window is None or q.shape[1] <= mask.window
