"""Softmax attention in PyTorch: the CPU path, and the reference of the kernels.

Every layout becomes left-padded batch entries, as `fla.ops.softmax.varlen` describes.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.core.custom_op import may_be_differentiated, needs_gradient
from fla.ops.softmax.blockwise import Block, average, walk, with_sink
from fla.ops.softmax.kv import KV, DenseKV, KVView, Mask, PackedKV, PagedKV
from fla.ops.softmax.sdpa import attend_in_two_parts, attend_to_all, attend_visible, can_attend_in_two_parts, fused
from fla.ops.softmax.varlen import RowFunction, Tensors, each, on_sequences, read_cu_seqlens, run
from fla.utils.hardware import is_on_host
from fla.utils.precision import cast
from fla.utils.tree import map_tensors

_QUERY_BLOCK = 512
_MANY_QUERIES = 32  # from here on, a mask on the CPU costs more than a loop over the sequences


def attend(
    q: Tensor, kv: KV, mask: Mask, scale: float, gate: Tensor | None, sink: Tensor | None, cu_seqlens: Tensor | None
) -> Tensor:
    """`attention`, for checked arguments."""
    is_plain = mask.causal and gate is None and sink is None and cu_seqlens is None
    if is_plain and _is_unmasked_step(q, kv, mask):
        return cast(attend_to_all(q, kv.keys, kv.values, scale), q.dtype)
    if is_plain and torch.compiler.is_compiling():
        if isinstance(kv, PackedKV):
            return _opaque(q, kv.keys, kv.values, kv.cu_seqlens, mask.window, scale)
        if isinstance(kv, DenseKV) and kv.lengths is None and mask.window and q.shape[1] == kv.keys.shape[1]:
            return _opaque(q, kv.keys, kv.values, None, mask.window, scale)
    function = partial(attend_padded, mask=mask, scale=scale, sink=sink)
    return on_layout(function, (q,), KVView(kv, (gate,), cu_seqlens), mask.window)


def _is_unmasked_step(q: Tensor, kv: KV, mask: Mask) -> bool:
    """Whether a CPU decodes one token that sees all its keys, where laying them out would cost more than attending."""
    if not (is_on_host(q) and q.shape[1] == 1 and q.numel() and isinstance(kv, DenseKV) and kv.lengths is None):
        return False
    sees_all = mask.window is None or kv.keys.shape[1] <= mask.window
    return sees_all and kv.keys.shape == kv.values.shape and not may_be_differentiated(q, kv.keys, kv.values)


def on_layout(function: RowFunction, queries: Tensors, view: KVView, window: int | None = None) -> Any:
    """Applies a row function that looks back over `window` tokens to keys in any layout. Padding gives 0."""
    kv, extras, cu_seqlens = view
    if isinstance(kv, PackedKV):
        packing = kv.cu_seqlens if cu_seqlens is None else (cu_seqlens, kv.cu_seqlens)
        return run(function, queries, (kv.keys, kv.values, *extras), packing)
    tokens = queries[0].shape[1]
    if 0 in queries[0].shape[:2]:
        return on_sequences(function, queries, each(lambda x: x[:, :0], (kv.keys, kv.values, *extras)))
    if cu_seqlens is not None:
        queries = each(partial(_unpack, cu_seqlens=cu_seqlens), queries)
    if isinstance(kv, PagedKV):
        counts = tokens if cu_seqlens is None else cu_seqlens.diff()[:, None]
        kv, extras = gather_pages(kv, extras, counts, queries[0].shape[1], window)
    key_count = kv.keys.shape[1]
    queries = each(lambda x: x[:, -key_count:], queries)
    first = None if kv.lengths is None else (key_count - kv.lengths).clamp_min(0)

    def as_queries(o: Tensor) -> Tensor:
        if first is not None:
            is_real = torch.arange(key_count - o.shape[1], key_count, device=o.device) >= first[:, None]
            o = o.where(_over_heads(is_real, o), 0)
        return o if cu_seqlens is None else _pack(o, cu_seqlens, tokens)

    return map_tensors(as_queries, function(*queries, kv.keys, kv.values, *extras, first=first))


def _over_heads(is_real: Tensor, x: Tensor) -> Tensor:
    """A mask of the leading axes of x, broadcast over its others."""
    return is_real.view(*is_real.shape, *[1] * (x.ndim - is_real.ndim))


def attend_padded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None = None,
    *,
    first: Tensor | None = None,
    mask: Mask,
    scale: float,
    sink: Tensor | None = None,
    with_max: bool = False,
) -> Any:
    """Attention as a row function. `with_max` also returns each query's largest logit."""
    if gate is None and sink is None and not with_max:
        if mask.causal and first is None and q.shape[1] == k.shape[1]:
            return _without_history(q, k, v, mask.window, scale).to(q.dtype)
        if mask.causal and not needs_gradient(q, k, v):  # a backward pass would keep its masks
            return _with_history(q, k, v, first, mask.window, scale).to(q.dtype)
        return walk(Block.attend, (q,), (k, v), first, scale, mask.window, mask.causal)

    def formula(block: Block, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None) -> Any:
        scores = block.scores(q, k) if g is None else block.scores(q, k) + block.gate_sums(g)
        scores = with_sink(block.masked(scores), sink)
        return (average(scores, v), scores.amax(-1)) if with_max else average(scores, v)

    return walk(formula, (q,), (k, v, gate), first, scale, mask.window, mask.causal)


def _without_history(q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float) -> Tensor:
    """Plain causal attention on SDPA, with no mask that grows with the square of the length."""
    rows, length = q.shape[:2]
    if window is None or length <= window:
        return fused(q, k, v, causal=True, scale=scale)
    # The first W queries are plainly causal. Each block of later ones sees the same band, so they share one mask.
    block = min(max(window, 64), 4 * _QUERY_BLOCK)
    span, spare = block + window - 1, (window - length) % block

    def blocks(x: Tensor, size: int) -> Tensor:
        return F.pad(x, (0, 0, 0, 0, 0, spare)).unfold(1, size, block).movedim(-1, 2).flatten(0, 1).contiguous()

    band = torch.ones(block, span, dtype=torch.bool, device=q.device).triu().tril(window - 1)
    first = fused(q[:, :window], k[:, :window], v[:, :window], causal=True, scale=scale)
    later = fused(blocks(q[:, window:], block), blocks(k[:, 1:], span), blocks(v[:, 1:], span), band, scale=scale)
    return torch.cat([first, later.reshape(rows, -1, *later.shape[2:])[:, : length - window]], 1)


def _with_history(q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, window: int | None, scale: float) -> Tensor:
    """Plain causal attention on SDPA for inference, which traces with dynamic shapes."""
    if is_on_host(q) and q.shape[1] >= _MANY_QUERIES:
        starts = [0] * len(q) if first is None else first.tolist()
        entries = zip(q.split(1), k.split(1), v.split(1), starts, strict=True)
        return torch.cat([_unpadded(q, k[:, start:], v[:, start:], window, scale) for q, k, v, start in entries])
    key_count, outputs = k.shape[1], []
    for start in range(0, q.shape[1], _QUERY_BLOCK):
        block = q[:, start : start + _QUERY_BLOCK]
        own = key_count - q.shape[1] + start
        low, high = 0 if window is None else max(own - window + 1, 0), own + block.shape[1]
        visible = None
        if block.shape[1] > 1 or first is not None:
            keys = torch.arange(low, high, device=q.device)
            age = torch.arange(own, high, device=q.device)[:, None] - keys
            visible = ((age >= 0) & (age < (window or key_count)))[None]
            if first is not None:  # a pad sees itself, since a softmax over nothing is NaN
                visible = (visible & (keys >= first[:, None, None])) | (age == 0)
        outputs.append(attend_visible(block, k[:, low:high], v[:, low:high], visible, scale))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


def _unpadded(q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float) -> Tensor:
    """`_with_history` for unpadded keys, on a CPU. Queries that come before the first key give 0."""
    if (window is None or k.shape[1] <= window) and can_attend_in_two_parts(q, k, v):
        return attend_in_two_parts(q, k, v, scale)
    return _under_band(q, k, v, window, scale)


def _under_band(q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float) -> Tensor:
    """With the queries reversed, the mask depends only on the sum of two indices, so it is a view of one vector."""
    past = k.shape[1] - q.shape[1]
    outputs = [q.new_zeros(len(q), max(-past, 0), q.shape[2], v.shape[3])]
    for start in range(max(-past, 0), q.shape[1], _QUERY_BLOCK):
        stop = min(start + _QUERY_BLOCK, q.shape[1])
        low, high = 0 if window is None else max(past + start - window + 1, 0), past + stop
        queries, keys = stop - start, high - low
        bias = torch.full([queries + keys - 1], -torch.inf, dtype=q.dtype, device=q.device)
        bias[0 if window is None else max(keys - window, 0) : keys] = 0
        band = bias.as_strided((queries, keys), (1, 1))
        outputs.append(fused(q[:, start:stop].flip(1), k[:, low:high], v[:, low:high], band, scale=scale).flip(1))
    return torch.cat(outputs, 1)


def _unpack(q: Tensor, cu_seqlens: Tensor) -> Tensor:
    """One batch entry for each sequence of packed queries, padded with zeros on the left."""
    longest = max(int(cu_seqlens.diff().max()), 1) if is_on_host(cu_seqlens) else q.shape[1]
    index = cu_seqlens[1:, None] + torch.arange(-longest, 0, device=q.device)
    is_real = index >= cu_seqlens[:-1, None]
    return q[0, index.clamp(0, q.shape[1] - 1)].where(_over_heads(is_real, q), 0)


def _pack(o: Tensor, cu_seqlens: Tensor, tokens: int) -> Tensor:
    """The reverse of `_unpack`. Tokens outside every sequence give 0."""
    token, ends = torch.arange(tokens, device=o.device), cu_seqlens[1:].long().contiguous()
    sequence = torch.searchsorted(ends, token, right=True).clamp_max(len(o) - 1)
    column = o.shape[1] + token - ends[sequence]
    is_real = (column >= 0) & (column < o.shape[1])
    return o[sequence, column.clamp(0, o.shape[1] - 1)][None].where(_over_heads(is_real[None], o), 0)


def gather_pages(
    kv: PagedKV, extras: Tensors, counts: Tensor | int, longest: int, window: int | None
) -> tuple[DenseKV, tuple[Any, ...]]:
    """Copies the keys, values and `extras` that the queries may see out of their pages.

    Each sequence has `counts` queries, at most `longest`. One whose table does not fit gets NaN values.
    """
    (pages, page_size), columns = kv.keys.shape[:2], kv.page_table.shape[1]
    room = columns * page_size
    key_count = room if window is None else min(room, window - 1 + longest)
    if is_on_host(kv.lengths):
        key_count = min(key_count, int(kv.lengths.max()))
    position = kv.lengths[:, None] + torch.arange(-max(key_count, longest), 0, device=kv.keys.device)
    page = kv.page_table.gather(1, position // page_size % columns)
    lengths = kv.lengths[:, None]
    oldest = torch.zeros_like(lengths) if window is None else (lengths - counts - window + 1).clamp_min(0)
    is_seen = position >= oldest
    is_bad = (is_seen & ((page < 0) | (page >= pages))).any(1, keepdim=True) | (lengths - oldest > room)
    page, place = page.clamp(0, pages - 1), position % page_size
    is_whole = is_on_host(is_seen) and bool(is_seen.all()) and not is_bad.any()  # which saves three copies

    def gather(pool: Tensor) -> Tensor:
        found = pool[page, place]
        return found if is_whole else found.flatten(2).where(is_seen[:, :, None], 0).view(found.shape)

    keys, values, *gathered = each(gather, (kv.keys, kv.values, *extras))
    if not is_whole:
        values = values.masked_fill(is_bad[:, :, None, None], torch.nan)
    return DenseKV(keys, values, kv.lengths), tuple(gathered)


# How the work is divided depends on the lengths, so the compiler is given one opaque op.
_READS_ON_HOST = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()
_TAGS: dict[str, Any] = {"tags": _READS_ON_HOST} if _READS_ON_HOST else {}


def _attend_plain(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: list[int] | None, window: int | None, scale: float
) -> Tensor:
    return on_sequences(partial(attend_padded, mask=Mask(window=window), scale=scale), (q,), (k, v), cu_seqlens)


@torch.library.custom_op("fla::softmax_attention", mutates_args=(), **_TAGS)
def _opaque(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, window: int | None, scale: float) -> Tensor:
    on_host = None if cu_seqlens is None else read_cu_seqlens(cu_seqlens, q)
    return _attend_plain(q, k, v, on_host, window, scale).contiguous()


@torch.library.custom_op("fla::softmax_attention_backward", mutates_args=(), **_TAGS)
def _gradients(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, window: int | None, scale: float
) -> list[Tensor]:
    on_host = None if cu_seqlens is None else cu_seqlens.tolist()
    pull_back = torch.func.vjp(lambda *qkv: _attend_plain(*qkv, on_host, window, scale), q, k, v)[1]  # type: ignore[call-arg]
    return [gradient.contiguous() for gradient in pull_back(do)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings = inputs[4:]


_opaque.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:3], v.shape[3]))
_gradients.register_fake(lambda do, q, k, v, *_: [x.new_empty(x.shape) for x in (q, k, v)])
_opaque.register_autograd(
    lambda ctx, do: (*_gradients(do, *ctx.saved_tensors, *ctx.settings), None, None, None), setup_context=_save
)
