"""The chunked recurrences in plain PyTorch, for the CPU and wherever the kernels do not run."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.kernels.args import DECAY_FLOOR, NORM_EPS, Inputs, Options
from fla.utils.checks import check_cu_seqlens_values
from fla.utils.precision import cast, without_autocast

CHUNK = 64
CHANNEL_CHUNK = 16  # a decay per channel needs chunk x chunk x K numbers


def log_decay(g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, gate: str, lower_bound: float) -> Tensor:
    """`g` is [..., heads, channels], with one channel for a decay per head."""
    if gate == "given":
        return g
    x = g if dt_bias is None else g + cast(dt_bias, g.dtype).view(g.shape[-2:])
    rate = 1.0 if A_log is None else cast(A_log, g.dtype).exp().unsqueeze(1)
    return -rate * F.softplus(x) if gate == "softplus" else lower_bound * (rate * x).sigmoid()


def recur(
    x: Inputs,
    options: Options,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    chunk: int | None = None,
    entering: list[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the output and the final state. The states that enter the chunks are appended to `entering`."""
    batch, length, heads, value_size = x.v.shape
    dtype, spans = torch.promote_types(x.v.dtype, torch.float32), sequence_spans(x.cu_seqlens, batch, length)
    if x.cu_seqlens is not None and (end := spans[-1][1]) < length:
        # Unused rows may hold NaN, which an activation's gradient would spread.
        x = x._replace(g=_zero_from(x.g, end), beta=_zero_from(x.beta, end))
    g = x.v.new_zeros(batch, length, heads, dtype=dtype) if x.g is None else cast(x.g, dtype)
    g = log_decay(g if x.by_channel else g[..., None], x.A_log, x.dt_bias, options.gate, options.lower_bound)
    beta = torch.ones_like(g[..., :1]) if x.beta is None else cast(x.beta, dtype)
    beta = beta[..., None] if beta.dim() == 3 else beta
    if options.beta_range:
        beta = beta.sigmoid() if options.beta_range == 1 else options.beta_range * beta.sigmoid()
    state = g.new_zeros(x.state_shape(options.v_first)) if x.state is None else cast(x.state, dtype)
    state = state.mT if options.v_first else state

    v, g = x.v, g if gk is None else g + gk
    by_column = gv is not None or beta.shape[-1] > 1
    if by_column:  # each column of the state has a transition of its own, which makes it a head of width 1
        g = g[..., None, :] + (g.new_zeros(value_size) if gv is None else gv)[..., None]
        g, beta, v = g.flatten(2, 3), beta.expand_as(v).flatten(2)[..., None], v.flatten(2)[..., None]
        state = state.mT.flatten(1, 2)[..., None]

    is_decode = length == 1 and x.probe is None and chunk is None and not torch.is_grad_enabled()
    advance = partial(_token_step if is_decode else _chunk_step, options=options)
    chunk = chunk or (CHUNK if g.shape[-1] == 1 else CHANNEL_CHUNK)
    with without_autocast(x.q):
        erase = [t for t in (x.probe, x.direction) if t is not None]
        o, state, states = scan((x.q, x.k, v, g, beta, *erase), state, spans, chunk, advance, entering is not None)

    def laid_out(s: Tensor) -> Tensor:
        s = s[..., 0].unflatten(-2, (heads, value_size)).mT if by_column else s
        return s.mT if options.v_first else s

    if entering is not None:
        entering += map(laid_out, states)
    return o.reshape(x.v.shape), laid_out(state).contiguous()


def _zero_from(x: Tensor | None, token: int) -> Tensor | None:
    return None if x is None else torch.cat([x[:, :token], torch.zeros_like(x[:, token:])], 1)


def sequence_spans(cu_seqlens: Tensor | None, batch: int, length: int) -> list[tuple[int, int]]:
    if cu_seqlens is None:
        return [(row * length, (row + 1) * length) for row in range(batch)]
    values = cu_seqlens.tolist()
    check_cu_seqlens_values("cu_seqlens", values, length)
    return list(pairwise(values))


def scan(
    tensors: tuple[Tensor, ...],
    state: Tensor,
    spans: list[tuple[int, int]],
    chunk: int,
    advance: Callable[..., tuple[Tensor, Tensor]],
    keep: bool,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Step n takes chunk n of every sequence that has one. Sorted by length, those are always the first few."""
    batch, length = tensors[0].shape[:2]
    device, total = state.device, batch * length
    lengths = [end - start for start, end in spans]
    chunk = max(1, min(chunk, max(lengths, default=0)))
    if total and lengths == [length] * batch and not keep:
        return *_scan_rows(tensors, state, chunk, advance), []
    order = sorted(range(len(spans)), key=lambda n: -lengths[n])
    steps: list[list[tuple[int, int]]] = [[] for _ in range(-(-max(lengths, default=0) // chunk))]
    for n in order:
        for step, first in zip(steps, range(*spans[n], chunk), strict=False):
            step.append((first, spans[n][1]))
    chunks = torch.tensor([span for step in steps for span in step], dtype=torch.long, device=device).view(-1, 2)
    tokens = chunks[:, :1] + torch.arange(chunk, device=device)
    tokens = tokens.where(tokens < chunks[:, 1:], total).flatten()  # past its end a sequence reads a row of zeros

    sizes = [len(step) * chunk for step in steps]
    pieces = [F.pad(t.flatten(0, 1), (0, 0, 0, 0, 0, 1)).index_select(0, tokens).split(sizes or 1) for t in tensors]
    ranking = torch.tensor(order, dtype=torch.long, device=device)
    state, finished, outputs = state.index_select(0, ranking), [], []
    entering: list[list[Tensor]] = [[] for _ in spans]
    for step, *piece in zip(steps, *pieces, strict=False):
        if len(step) < len(state):
            state, done = state.split([len(step), len(state) - len(step)])
            finished.append(done)
        if keep:
            for n, row in zip(order, state, strict=False):
                entering[n].append(row)
        o, state = advance(*(t.unflatten(0, (-1, chunk)).transpose(1, 2).to(state.dtype) for t in piece), state)
        outputs.append(o.transpose(1, 2).flatten(0, 1).to(tensors[2].dtype))

    o = tensors[2].new_zeros(total + 1, *tensors[2].shape[2:])
    if outputs:
        o = o.index_copy(0, tokens, torch.cat(outputs))
    state = torch.cat([state, *reversed(finished)]).index_select(0, ranking.argsort())
    return o[:total], state, [row for rows in entering for row in rows]


def _scan_rows(
    tensors: tuple[Tensor, ...], state: Tensor, chunk: int, advance: Callable[..., tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """`scan` where each row is one whole sequence, so that a chunk is a view and nothing is gathered."""
    length, outputs = tensors[0].shape[1], []
    by_head = [t.transpose(1, 2) for t in tensors]
    for piece in zip(*(t.split(chunk, 2) for t in by_head), strict=True) if length > chunk else [tuple(by_head)]:
        if missing := chunk - piece[0].shape[2]:
            piece = tuple(F.pad(t, (0, 0, 0, missing)) for t in piece)
        o, state = advance(*(cast(t, state.dtype) for t in piece), state)
        outputs.append(cast((o[:, :, :-missing] if missing else o).transpose(1, 2), tensors[2].dtype))
    return torch.cat(outputs, 1).flatten(0, 1), state


def _for_value_heads(heads: int, q: Tensor, k: Tensor, *erase: Tensor, normalize: bool) -> list[Tensor]:
    """q and k, at unit length if `normalize`, and any probe and direction, each repeated to `heads` heads."""
    both = torch.stack([q, k, *erase])
    if normalize:
        both = both * (both.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt()
    return list((both if q.shape[1] == heads else both.repeat_interleave(heads // q.shape[1], 2)).unbind())


def _token_step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, *, options: Options
) -> tuple[Tensor, Tensor]:
    """`_chunk_step` for one token and without gradients: the recurrence as it is written, on one copy of the state."""
    q, k = _for_value_heads(v.shape[1], q, k, normalize=options.normalize)
    state = state * g.exp().mT
    state.addcmul_(k.mT, beta * (v - k @ state) if options.erase else v)
    return options.scale * (q @ state), state


def _chunk_step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *rest: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    """Tensors are [sequences, heads, tokens, channels]. `rest` is any probe and direction, then the K x V state."""
    *erase, state = rest
    q, k, *erase = _for_value_heads(v.shape[1], q, k, *erase, normalize=options.normalize)
    total = g.clamp(min=DECAY_FLOOR).cumsum(-2)
    square = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device)

    def decays(reached: Tensor, first_hidden: int) -> Tensor:
        gaps = reached[..., None, :] - total[..., None, :, :]
        # On a CPU, `exp` takes four times as long as `exp2` where the result is 0.
        return (gaps.masked_fill(square.triu(first_hidden)[..., None], -torch.inf) * math.log2(math.e)).exp2()

    def pairs(left: Tensor, right: Tensor, between: Tensor) -> Tensor:
        if g.shape[-1] == 1:
            return left @ right.mT * between[..., 0]
        return ((between * right[..., None, :, :]) @ left[..., None])[..., 0]

    writes, between, last = [(k, v)], decays(total, 1), total[..., -1:, :]
    if options.erase:
        probe, key = erase[0] if erase else k, erase[1] if len(erase) == 2 else k
        seen = F.pad(total, (0, 0, 1, 0))[..., :-1, :] if options.probe_first else total
        before = decays(seen, 0) if erase else between
        read, overlaps = (probe * seen.exp()) @ state, pairs(probe, key, before)
        if len(erase) == 2:
            target, overlaps = read + pairs(probe, k, before) @ v, -overlaps
        else:
            target, overlaps, writes = beta * (v - read), beta * overlaps, []
        writes.append((key, torch.linalg.solve_triangular(overlaps, target, upper=False, unitriangular=True)))
    o, state = (q * total.exp()) @ state, last.exp().mT * state
    for key, written in writes:
        o, state = o + pairs(q, key, between) @ written, state + (key * (last - total).exp()).mT @ written
    return options.scale * o, state
