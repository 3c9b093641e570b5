"""The entry point of every public recurrence. It checks the shared keywords and runs the registered ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.kernels.args import Inputs, Options
from fla.ops.core import library, torch_backend
from fla.ops.core.arguments import RecurrenceVariant, autocast, parse, promote_values, time_reversal
from fla.ops.core.custom_op import needs_gradient
from fla.ops.core.recurrence import Recurrence
from fla.ops.cp.comm import entering_states
from fla.ops.cp.context import FLACPContext, local_cu_seqlens
from fla.utils.checks import check_counts, check_tensor


def run(
    variant: RecurrenceVariant,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    /,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    reverse: bool = False,
    return_intermediate_states: bool = False,
    chunk_size: int = 64,
    probe: Tensor | None = None,
    direction: Tensor | None = None,
    cp_context: FLACPContext | None = None,
    **keywords: Any,
) -> tuple[Any, ...]:
    """Returns `(o, final_state)`, and the intermediate states if asked. `parse` lists the other keywords."""
    q, k, v, probe, direction = autocast(q, k, v, probe, direction)
    output_dtype = getattr(v, "dtype", None)
    if is_mixed := output_dtype != getattr(q, "dtype", None):
        q, k, v, probe, direction = promote_values(q, k, v, probe, direction)
    if cp_context is not None:
        keywords["cu_seqlens_cpu"] = None
        cu_seqlens = local_cu_seqlens(
            cp_context,
            q,
            initial_state=initial_state,
            output_final_state=keywords.get("output_final_state"),
            reverse=reverse,
            gv=gv,
            return_intermediate_states=return_intermediate_states,
        )
    x = Inputs(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens, probe, direction)
    x, options = parse(variant, x, **keywords)
    for name, decay, like in (("gk", gk, q), ("gv", gv, v)):
        if decay is not None:
            if not variant.stepwise:
                raise ValueError(f"{variant.name} takes no `{name}`: the recurrent form does")
            check_tensor(name, decay, (*v.shape[:3], like.shape[3]), q.device)
    if cp_context is not None:
        x = x._replace(state=_from_earlier_ranks(variant, x, options, gk, cp_context))
    if reverse:
        flip = time_reversal(x)
        x, gk, gv = x.map_tokens(flip), flip(gk), flip(gv)
    reported = (_entering_states(x, options, chunk_size, gk, gv),) if return_intermediate_states else ()
    o, state = _advance(variant, x, options, gk, gv)
    o = o.to(output_dtype) if is_mixed else o
    return flip(o) if reverse else o, state if options.keep_state else None, *reported


def _advance(
    variant: RecurrenceVariant, x: Inputs, options: Options, gk: Tensor | None, gv: Tensor | None
) -> tuple[Tensor, Tensor]:
    if variant.stepwise:
        return library.recurrent(gk, gv, *x, *options)
    if not needs_gradient(*x):
        options = options._replace(keep_work=False)
    o, state, _, _ = library.chunk(*x, *options)
    return o, state


def _from_earlier_ranks(
    variant: RecurrenceVariant, x: Inputs, options: Options, gk: Tensor | None, context: FLACPContext
) -> Tensor | None:
    """The initial states. From the state [0 | I] with the values [V | 0], a segment ends at its own map [N | M]."""
    if x.beta is not None and x.beta.dim() == 4:
        raise ValueError("`cp_context` cannot be combined with a `beta` for each value channel")
    if context.reach == 0:
        return None
    _, heads, keys, values = x.state_shape(False)
    identity = torch.eye(keys, dtype=torch.promote_types(x.v.dtype, torch.float32), device=x.v.device)
    if context.reach == 1 or not variant.erase:  # M is not needed, or is diagonal; 16 columns keep the rows aligned
        identity = identity.new_ones(keys, 0 if context.reach == 1 else 16)
    start = F.pad(identity, (values, 0)).repeat(1, heads, 1, 1)
    tail = x.map_tokens(context.tail)
    tail = tail._replace(v=F.pad(tail.v, (0, identity.shape[1])), state=start, cu_seqlens=None)
    _, maps = _advance(variant, tail, options._replace(v_first=False, keep_state=True), context.tail(gk), None)
    states = entering_states(maps if variant.erase else maps[..., : values + 1], values, context)
    return (states.mT if options.v_first else states).contiguous()


def run_in_pytorch(
    variant: RecurrenceVariant,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    /,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    chunk_size: int,
    initial_state: Tensor | None = None,
    probe: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """For the `naive_` forms, on any device. A `chunk_size` of 1 goes token by token."""
    check_counts(chunk_size=chunk_size)
    x, options = parse(variant, Inputs(q, k, v, g, beta, state=initial_state, probe=probe), **keywords)
    o, state = torch_backend.recur(x, options, chunk=chunk_size)
    return o, state if options.keep_state else None


def recurrence(chunk: Callable[..., Any], variant: RecurrenceVariant) -> Recurrence:
    """For layers: a public chunked function, with the in-place step of the same `variant`."""
    return Recurrence(chunk=chunk, step=partial(step, variant), takes_slots=True, context_parallel=chunk)


def step(
    variant: RecurrenceVariant,
    /,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    state: Tensor,
    output_state: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    probe: Tensor | None = None,
    direction: Tensor | None = None,
    slots: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    """The `step` of a `Recurrence` that `takes_slots`."""
    q, k, v, probe, direction = autocast(q, k, v, probe, direction)
    output_dtype = getattr(v, "dtype", None)
    if is_mixed := output_dtype != getattr(q, "dtype", None):
        q, k, v, probe, direction = promote_values(q, k, v, probe, direction)
    x = Inputs(q, k, v, g, beta, A_log, dt_bias, state if slots is None else None, cu_seqlens, probe, direction)
    x, options = parse(variant, x, output_final_state=True, **keywords)
    output_state = state if output_state is None else output_state
    dtype = torch.promote_types(v.dtype, torch.float32)
    sequences, *shape = x.state_shape(options.v_first)
    if slots is not None:
        check_tensor("slots", slots, (sequences,), q.device, (torch.long,))
        if output_state is not state:
            raise ValueError("with `slots` the pool `state` is updated in place, so `output_state` cannot be given")
        slots = slots.contiguous()
    check_tensor("output_state", output_state, (sequences if slots is None else "S", *shape), q.device, (dtype,))
    if not output_state.is_contiguous():
        raise ValueError("`output_state`, or `state` if it is updated in place, must be contiguous")
    _refuse_gradients("the in-place step", *x)
    if x.state is output_state:  # an op must not take the tensor that it writes a second time
        x = x._replace(state=None)
    o = library.step(output_state, slots, *x, *options)
    return o.to(output_dtype) if is_mixed else o


def _refuse_gradients(what: str, *tensors: Tensor | None) -> None:
    if needs_gradient(*tensors):
        raise ValueError(f"{what} has no gradient: call it under torch.no_grad() or torch.inference_mode()")


def _entering_states(x: Inputs, options: Options, chunk_size: int, gk: Tensor | None, gv: Tensor | None) -> Tensor:
    check_counts(chunk_size=chunk_size)
    _refuse_gradients("`return_intermediate_states`", *x, gk, gv)
    states: list[Tensor] = []
    torch_backend.recur(x, options, gk, gv, chunk_size, states)
    shape = (x.q.shape[0], len(states) // max(x.q.shape[0], 1), *x.state_shape(options.v_first)[1:])
    return torch.stack(states).to(x.v.dtype).reshape(shape) if states else x.v.new_empty(shape)
