"""The decode kernels as one op, which has no gradient."""

from torch import Tensor

from fla.ops.core.custom_op import KernelOp, may_be_differentiated
from fla.ops.softmax.kv import DenseKV, KVView, PagedKV
from fla.utils.hardware import uses_kernels

_WIDEST = 256
_MOST_QUERIES = 8  # of a sequence with dense keys. Each reads the history by itself


def decodes(q: Tensor, view: KVView, *others: Tensor | None) -> bool:
    """Whether `decode` takes this call, whose remaining inputs are `others`."""
    kv = view.kv
    is_short = isinstance(kv, DenseKV) and q.shape[1] <= _MOST_QUERIES and q.shape[1] < kv.keys.shape[1]
    if not (is_short or isinstance(kv, PagedKV)) or view.cu_seqlens is not None or not uses_kernels(q):
        return False
    if 0 in q.shape or max(q.shape[3], kv.values.shape[3]) > _WIDEST:
        return False
    return not may_be_differentiated(q, kv.keys, kv.values, *view.extras, *others)


def decode(
    q: Tensor,
    view: KVView,
    scale: float,
    window: int | None = None,
    *,
    r: Tensor | None = None,
    gate: Tensor | None = None,
    gate_scale: float = 1.0,
    channel_gate: Tensor | None = None,
    w: Tensor | None = None,
    beta: Tensor | None = None,
    sink: Tensor | None = None,
    sees_own_key: bool = True,
    breaks_stick: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attention of each sequence's last tokens [N, T, H, K], with the terms of any variant.

    Args:
        q: The queries.
        view: A dense or paged KV cache. Its values may have more heads than its keys.
        scale: Multiplies q . k.
        window: The keys that a query sees, its own included.
        r: Parallax's second query.
        gate: Log forget gates [..., H], laid out like the keys.
        gate_scale: Multiplies `gate`.
        channel_gate: Wall attention's log decays [..., H, K], laid out like the keys.
        w: PaTH's directions, laid out like the keys.
        beta: Their strengths [..., H_kv].
        sink: [H]. One more logit for each head, which has no value.
        sees_own_key: If false, a query sees only earlier keys.
        breaks_stick: Whether stick-breaking takes the place of the softmax.

    Returns:
        The output, and with `breaks_stick` the weight that no key took, [N, T, H].
    """
    kv = view.kv
    assert isinstance(kv, DenseKV | PagedKV)
    layout = (kv.lengths, kv.page_table if isinstance(kv, PagedKV) else None)
    tensors = (q, r, kv.keys, kv.values, gate, channel_gate, w, beta, sink)
    return _DECODE(*tensors, *layout, scale, gate_scale, window, sees_own_key, breaks_stick)


def _allocate_outputs(
    q: Tensor,
    r: Tensor | None,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
    g: Tensor | None,
    w: Tensor | None,
    beta: Tensor | None,
    sink: Tensor | None,
    lengths: Tensor | None,
    page_table: Tensor | None,
    scale: float,
    gate_scale: float,
    window: int | None,
    sees_own_key: bool,
    breaks_stick: bool,
) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(q.shape[:3] if breaks_stick else 0)


_DECODE = KernelOp("attention_variant_decode", "attention_variants.decode:decode", _allocate_outputs)
