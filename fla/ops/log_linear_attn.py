"""Log-linear attention. With t and s counted from the start of the sequence:

    o_t = scale sum over s <= t of level_scales_t[bit length of t XOR s] exp(g_{s+1} + ... + g_t) (q_t^T k_s) v_s

q and k are [B, T, G, K], v and o [B, T, H, V], g [B, T, H], and `level_scales` [B, T, H, levels].
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fla._compat.torch_internals import assert_on_device, is_traced
from fla.kernels.args import DECAY_FLOOR, Inputs
from fla.kernels.families.support import has_own_kernels
from fla.ops.core.arguments import RecurrenceVariant, check_head_first, parse_qkv, state_parts
from fla.ops.core.custom_op import Op, gradients_inside_op
from fla.ops.core.dispatch import run
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.value_dtype import any_value_dtype
from fla.utils.allocation import allocate_like
from fla.utils.checks import INTEGERS, check_cu_seqlens_values, check_tensor
from fla.utils.precision import widen

__all__ = ["LOG_LINEAR_ATTN", "LogLinearAttentionState", "chunk_log_linear_attn"]
_VARIANT = RecurrenceVariant("chunk_log_linear_attn")
_BITS = 6
_CHUNK = 2**_BITS


class LogLinearAttentionState(NamedTuple):
    """The state of `chunk_log_linear_attn`. Its size is fixed by the number of levels.

    Attributes:
        ht: [N, slots, H, K, V], one state for each set bit of the number of whole chunks.
        offsets: [N], the tokens seen.
        q_prev, k_prev, v_prev, g_prev, level_scales_prev: [N, 64, ...], the inputs of the unfinished chunk.
    """

    ht: Tensor  # [N, slots, H, K, V]: for each set bit j of the number of whole chunks, the sum of 2^j of them
    offsets: Tensor  # [N]: the tokens seen
    q_prev: Tensor  # these five are [N, 64, ...]: the inputs of the unfinished chunk, then zeros
    k_prev: Tensor
    v_prev: Tensor
    g_prev: Tensor
    level_scales_prev: Tensor


class _Tokens(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    level_scales: Tensor


@any_value_dtype
def chunk_log_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    level_scales: Tensor,
    initial_state: LogLinearAttentionState | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    scale: float | None = 1.0,
    *,
    head_first: bool = False,
) -> tuple[Tensor, LogLinearAttentionState | None]:
    """Computes log-linear attention.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        g: Log decays [B, T, HV].
        level_scales: [B, T, HV, levels]. Sequences of up to 2^(levels - 1) tokens fit, cached ones included.
        initial_state: The final state of an earlier call.
        scale: Multiplies q. The default is 1.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state a `LogLinearAttentionState`, or None unless
        `output_final_state`.
    """
    check_head_first(head_first)
    x, inputs, scale = _checked(q, k, v, g, level_scales, cu_seqlens, scale)
    if initial_state is None and q.numel() > 0:
        return _FORWARD(*inputs, cu_seqlens, scale), _state_after(x, inputs) if output_final_state else None
    o, *final = _in_pytorch(inputs, initial_state, cu_seqlens, scale)
    return o, LogLinearAttentionState(*final) if output_final_state else None


def _in_pytorch(inputs: _Tokens, initial_state: Any, cu_seqlens: Tensor | None, scale: float) -> list[Tensor]:
    """o, then the parts of the final state. It reads `cu_seqlens` and the state's counts on the host."""
    q, state = inputs.q, _start(inputs, initial_state, cu_seqlens)
    _, tokens_seen, *_ = state
    seen = [0] * len(tokens_seen) if initial_state is None else tokens_seen.tolist()
    with torch.autocast(q.device.type, enabled=False):
        if cu_seqlens is None and all(count == seen[0] for count in seen):
            return _advance(inputs, state, seen[0] if seen else 0, scale)
        edges = [n * q.shape[1] for n in range(len(seen) + 1)] if cu_seqlens is None else cu_seqlens.tolist()
        check_cu_seqlens_values("cu_seqlens", edges, q.shape[0] * q.shape[1])
        sizes = [end - start for start, end in pairwise([*edges, q.shape[0] * q.shape[1]])]
        pieces = zip(*(t.flatten(0, 1)[None].split(sizes, 1) for t in inputs), strict=True)
        rows = [
            _advance(_Tokens._make(piece), [part[n : n + 1] for part in state], count, scale)
            for n, (count, piece) in enumerate(zip(seen, pieces, strict=False))
        ]
        o = F.pad(torch.cat([row[0] for row in rows], 1), (0, 0, 0, 0, 0, sizes[-1])).reshape(inputs.v.shape)
        return [o, *(torch.cat(parts) for parts in zip(*(row[1:] for row in rows), strict=True))]


def _few_tokens(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    level_scales: Tensor,
    initial_state: LogLinearAttentionState | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    scale: float | None = 1.0,
) -> tuple[Tensor, LogLinearAttentionState | None]:
    """The same for up to a chunk of tokens in each row, with the same steps whatever the rows have seen."""
    x, inputs, scale = _checked(q, k, v, g, level_scales, cu_seqlens, scale)
    if cu_seqlens is not None or not 0 < q.shape[1] <= _CHUNK or q.shape[0] == 0:
        return chunk_log_linear_attn(q, k, v, g, level_scales, initial_state, output_final_state, cu_seqlens, scale)
    (slots, seen, *unfinished), (length, heads, levels) = _start(inputs, initial_state, None), level_scales.shape[1:]
    _check_length(seen.max() + length, levels)
    rows, place, bit = (torch.arange(n, device=q.device) for n in (len(q), 2 * _CHUNK, slots.shape[1]))
    rows, first, index = rows[:, None], seen[:, None] // _CHUNK, seen[:, None] % _CHUNK + place[:length]
    window = [
        torch.cat([old, torch.zeros_like(old)], 1).index_put_((rows, index), new)
        for old, new in zip(unfinished, inputs, strict=True)
    ]
    _, k, v, g, _ = window
    q, k, v, g = (widen(t).transpose(1, 2) for t in (inputs.q, k, v, g))  # [N, heads, tokens, ...]
    q, k = (t.repeat_interleave(heads // t.shape[1], dim=1) for t in (q, k))
    total = g.to(slots.dtype).cumsum(2)
    own = total.take_along_dim(index[:, None], 2)[..., None]

    # Each token of the window, and then each slot, is read with the level of its first position.
    sources = _CHUNK * first + place, _CHUNK * (first >> bit + 1 << bit + 1)
    apart = (_CHUNK * first + index)[..., None] ^ torch.cat(sources, 1)[:, None]
    level = (apart[..., None] >> torch.arange(levels - 1, device=q.device) > 0).sum(-1)
    near, far = (
        (scale * level_scales.to(q.dtype))
        .transpose(1, 2)
        .take_along_dim(level[:, None], 3)
        .tensor_split([2 * _CHUNK], 3)
    )
    between = (own - total[:, :, None]).masked_fill(index[:, None, :, None] < place, -torch.inf).exp()
    with torch.autocast(q.device.type, enabled=False):
        o = (q @ k.mT * between * near) @ v + own.exp() * (far.movedim(3, 1)[..., None] * (q[:, None] @ slots)).sum(1)
        whole = total[..., _CHUNK - 1, None, None]
        finished = (k[:, :, :_CHUNK] * (whole - total[..., :_CHUNK, None]).exp()).mT @ v[:, :, :_CHUNK]

    # A finished chunk enters the slots as a carry does a binary number.
    carry = index[:, -1:] >= _CHUNK - 1
    flipped, is_set = ((t >> bit & 1).bool()[..., None, None, None] for t in (first ^ (first + carry), first + carry))
    slots = slots * whole.exp().where(carry[..., None, None], 1)[:, None]
    merged = (finished + slots.where(flipped, 0).sum(1))[:, None]
    slots = merged.where(flipped & is_set, slots).where(is_set, 0)
    state = LogLinearAttentionState(slots, seen + length, *(t[rows, _CHUNK * carry + place[:_CHUNK]] for t in window))
    return o.transpose(1, 2).to(x.v.dtype).contiguous(), state if output_final_state else None


def _checked(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, level_scales: Tensor, cu_seqlens: Tensor | None, scale: float | None
) -> tuple[Inputs, _Tokens, float]:
    x, scale = parse_qkv(_VARIANT.name, q, k, v, cu_seqlens, scale=scale)
    check_tensor("g", g, v.shape[:3], q.device)
    check_tensor("level_scales", level_scales, (*v.shape[:3], "levels"), q.device)
    return x, _Tokens(x.q, x.k, x.v, g.clamp(min=DECAY_FLOOR), level_scales), scale


def _check_length(tokens: int | Tensor, levels: int) -> None:
    """In a graph, or a run that rehearses one, the device has to check."""
    if isinstance(tokens, Tensor):
        if (
            torch.compiler.is_compiling()
            or is_traced()
            or (tokens.is_cuda and torch.cuda.is_current_stream_capturing())
        ):
            return assert_on_device(tokens <= 2 ** (levels - 1), "a sequence is too long for its `level_scales`")
        tokens = int(tokens)
    if tokens > 2 ** (levels - 1):
        needed = (tokens - 1).bit_length() + 1
        raise ValueError(f"`level_scales` has {levels} levels, but a sequence of {tokens} tokens needs {needed}")


def _state_after(x: Inputs, inputs: _Tokens) -> LogLinearAttentionState:
    """Each slot sums one stretch of its sequence, so one packed scan finds them all."""
    rows, device = [t.flatten(0, 1) for t in inputs], x.q.device
    edges = torch.arange(len(x.q) + 1, device=device) * x.q.shape[1] if x.cu_seqlens is None else x.cu_seqlens.long()
    edges = edges.clamp(0, len(rows[0])).cummax(0).values
    shifts = _BITS + torch.arange(_count_slots(inputs.level_scales), -1, -1, device=device)
    cuts = edges[:-1, None] + (edges.diff()[:, None] >> shifts << shifts)
    cu_seqlens = torch.cat([cuts.flatten(), edges[-1:]])
    _, k, v, g, _ = (t[None] for t in rows)
    sums = run(_VARIANT, k, k, v, g, output_final_state=True, cu_seqlens=cu_seqlens)[1]
    decays = torch.segment_reduce(widen(g[0]), "sum", offsets=cu_seqlens, unsafe=True)
    sums, decays = (t.unflatten(0, cuts.shape)[:, :-1].flip(1) for t in (sums, decays))
    later = F.pad(decays.cumsum(1), (0, 0, 1, 0))[:, :-1]
    index = cuts[:, -1:] + torch.arange(_CHUNK, device=device)
    index, is_real = index.clamp(max=len(rows[0]) - 1), index < edges[1:, None]
    unfinished = (t[index].where(is_real.view(*index.shape, *[1] * (t.dim() - 1)), 0) for t in rows)
    return LogLinearAttentionState(sums * later.exp()[..., None, None], edges.diff().int(), *unfinished)


def _count_slots(level_scales: Tensor) -> int:
    return max(level_scales.shape[3] - _BITS, 1)


def _start(inputs: _Tokens, state: LogLinearAttentionState | None, cu_seqlens: Tensor | None) -> list[Tensor]:
    """The parts of the initial state."""
    q, v, level_scales = inputs.q, inputs.v, inputs.level_scales
    count = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    slots = (count, _count_slots(level_scales), v.shape[2], q.shape[3], v.shape[3])
    shapes = [slots, (count,), *((count, _CHUNK, *t.shape[2:]) for t in inputs)]
    dtypes = [torch.promote_types(v.dtype, torch.float32), torch.int32, *(t.dtype for t in inputs)]
    if state is None:
        return [v.new_zeros(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    parts = state_parts(state, *LogLinearAttentionState._fields)
    for name, part, shape in zip(LogLinearAttentionState._fields, parts, shapes, strict=True):
        check_tensor(f"initial_state.{name}", part, shape, v.device, *([INTEGERS] if name == "offsets" else []))
    return [part.to(dtype) for part, dtype in zip(parts, dtypes, strict=True)]


def _advance(inputs: _Tokens, state: list[Tensor], seen: int, scale: float) -> list[Tensor]:
    """For sequences that have all seen the same number of tokens: o, then the parts of the next state."""
    slots, tokens_seen, *unfinished = state
    (first, held), length, heads, levels = divmod(seen, _CHUNK), *inputs.level_scales.shape[1:]
    _check_length(seen + length, levels)
    # The last chunk is always an unfinished one, so that what it reads is the next state.
    chunks = [
        torch.cat([old[:, :held], new, torch.zeros_like(old[:, (held + length) % _CHUNK :])], 1).unflatten(
            1, (-1, _CHUNK)
        )
        for old, new in zip(unfinished, inputs, strict=True)
    ]
    q, k, v, g, weights = (t.to(slots.dtype).transpose(2, 3) for t in chunks)  # [B, chunks, heads, tokens, ...]
    q, k = (t.repeat_interleave(heads // t.shape[2], dim=2) for t in (q, k))
    weights = scale * F.pad(weights, (0, _BITS + 1 + slots.shape[1] - levels))
    total = g.cumsum(-1)[..., None]
    place = torch.arange(_CHUNK, device=q.device)
    level = ((place[:, None] ^ place)[..., None] >= 2 ** place[:_BITS]).sum(-1)
    between = (total - total.mT).masked_fill(place[:, None] < place, -torch.inf).exp()
    o = (q @ k.mT * between * weights.gather(-1, level.expand_as(between))) @ v

    # In round j, `runs` are the sums of aligned runs of 2^j chunks, and `since` is the decay from the start of a
    # chunk's run to its own start. A chunk in an odd run reads the run before it.
    decays = total[..., -1:, :]
    runs, since, read = (k * (decays - total).exp()).mT @ v, torch.zeros_like(decays), []
    numbers, q = first + torch.arange(q.shape[1], device=q.device), q * total.exp()
    for j, slot in enumerate(slots.unbind(1)):
        if (first + q.shape[1] - 1) >> j == 0:
            read.append(torch.zeros_like(slot))
            continue
        before = (first >> j) % 2
        runs = torch.cat([slot[:, None], runs], 1) if before else runs
        odd_one = (before + decays.shape[1]) % 2
        runs, decays = F.pad(runs, (0,) * 7 + (odd_one,)), F.pad(decays, (0,) * 6 + (before, odd_one))
        pair, is_odd = (numbers >> (j + 1)) - (first >> (j + 1)), (numbers >> j)[:, None, None, None] % 2 == 1
        earlier = (runs[:, ::2][:, pair] * since.exp()).where(is_odd, 0)
        o = o + weights[..., _BITS + 1 + j, None] * (q @ earlier)
        read.append(earlier[:, -1])
        since = since + decays[:, ::2][:, pair].where(is_odd, 0)
        runs, decays = runs[:, ::2] * decays[:, 1::2].exp() + runs[:, 1::2], decays[:, ::2] + decays[:, 1::2]
    o = o.transpose(2, 3).flatten(1, 2)[:, held : held + length].to(inputs.v.dtype).contiguous()
    return [o, torch.stack(read, 1), tokens_seen + length, *(t[:, -1].clone() for t in chunks)]


def _output(*args: Any) -> Tensor:
    q, k, v, g, level_scales, cu_seqlens, scale = args
    if not has_own_kernels(q, v):
        o, *_ = _in_pytorch(_Tokens(q, k, v, g, level_scales), None, cu_seqlens, scale)
        return o.clone()  # autograd forbids writing to an op's views
    from fla.kernels.families import log_linear

    if q.shape[1] > 2 ** (level_scales.shape[3] - 1):
        _check_length(q.shape[1] if cu_seqlens is None else cu_seqlens.diff().max(), level_scales.shape[3])
    return log_linear.forward(*args)


def _gradients(do: Tensor, *args: Any) -> list[Tensor]:
    *tensors, cu_seqlens, scale = args
    inputs = _Tokens._make(tensors)
    if has_own_kernels(inputs.q, inputs.v):
        from fla.kernels.families import log_linear

        return log_linear.backward(do, *args)
    return gradients_inside_op(lambda *t: _in_pytorch(_Tokens._make(t), None, cu_seqlens, scale)[:1], inputs, [do])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors)


_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor g, Tensor level_scales, Tensor? cu_seqlens, float scale"
_FORWARD = Op("log_linear_forward", f"({_ARGUMENTS}) -> Tensor", _output, lambda q, k, v, *_: allocate_like(v))
_BACKWARD = Op(
    "log_linear_backward",
    f"(Tensor do, {_ARGUMENTS}) -> Tensor[]",
    _gradients,
    lambda do, q, k, v, g, level_scales, *_: [allocate_like(t) for t in (q, k, v, g, level_scales)],
)
_FORWARD.register_autograd(lambda ctx, do: () if do is None else _BACKWARD(do, *ctx.saved_tensors, ctx.scale), _save)
LOG_LINEAR_ATTN = Recurrence(chunk_log_linear_attn, recurrent=_few_tokens)
