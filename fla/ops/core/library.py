"""The recurrences as `torch.library` ops. Each runs the kernels where it can, and plain PyTorch elsewhere.

The last arguments of each are the fields of `Inputs` and then those of `Options`.
"""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from fla.kernels.args import Inputs, Options
from fla.kernels.common.replay import replayed
from fla.ops.core import torch_backend
from fla.ops.core.custom_op import Op, fill_present, gradients_inside_op, or_zeros, present
from fla.utils.allocation import allocate_like
from fla.utils.hardware import uses_kernels

MAX_KEY_SIZE = 256  # a wider state does not fit a program's registers
_COUNT = len(Inputs._fields)
Results = tuple[Tensor | None, ...]


def on_kernels(q: Tensor) -> bool:
    return uses_kernels(q) and q.shape[-1] <= MAX_KEY_SIZE


@cache
def _passes() -> Any:
    return import_module("fla.kernels.recurrence.passes")  # it needs Triton


def _unpack(args: Sequence[Any]) -> tuple[Inputs, Options]:
    """The reverse of `(*x, *options)`: the dispatcher takes no records."""
    return Inputs(*args[:_COUNT]), Options(*args[_COUNT:])


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    """Callers often pass slices of one projection. A copy inside a `replayed` function would rule out its replay."""
    return [None if x is None else x.contiguous() for x in tensors]


def _empty_state(x: Inputs, options: Options) -> Tensor | None:
    dtype = torch.promote_types(x.v.dtype, torch.float32)
    return x.v.new_empty(x.state_shape(options.v_first), dtype=dtype) if options.keep_state else None


def _in_pytorch(x: Inputs, options: Options, gk: Tensor | None = None, gv: Tensor | None = None) -> Results:
    o, state = torch_backend.recur(x, options, gk, gv)
    return o.clone(), state.clone() if options.keep_state else None  # autograd forbids writing to an op's views


def _chunk(*args: Any) -> Results:
    """Returns the output, the final state, and two workspaces that the backward op reads."""
    if not on_kernels(args[0]):
        return *_in_pytorch(*_unpack(args)), None, None
    return _forward_kernels(*_contiguous(*args[:_COUNT]), *args[_COUNT:])


@replayed
def _forward_kernels(*args: Any) -> Results:
    return _passes().forward(*_unpack(args))


@replayed
def _backward_kernels(do: Tensor, d_state: Any, pairs: Any, factors: Any, *args: Any) -> list[Tensor]:
    return present(_passes().backward(*_unpack(args), do, d_state, pairs, factors))


def _chunk_fake(*args: Any) -> Results:
    x, options = _unpack(args)
    if not on_kernels(x.q):
        return allocate_like(x.v), _empty_state(x, options), None, None
    from fla.kernels.recurrence.plan import Plan

    return allocate_like(x.v), _empty_state(x, options), *Plan(x, options.erase).workspaces(x.q)


def _recurrent(gk: Tensor | None, gv: Tensor | None, *args: Any) -> Results:
    if not on_kernels(args[0]):
        return _in_pytorch(*_unpack(args), gk, gv)
    return _recurrent_kernel(*_contiguous(*args[:_COUNT], gk, gv), *args[_COUNT:])


@replayed
def _recurrent_kernel(*args: Any) -> Results:
    """Takes the inputs, gk and gv, and the options."""
    from fla.kernels.recurrence.decode import run

    x, (gk, gv, *settings) = Inputs(*args[:_COUNT]), args[_COUNT:]
    options = Options(*settings)
    state = _empty_state(x, options)
    return run(x, options, state, gk, gv), state


def _recurrent_fake(gk: Tensor | None, gv: Tensor | None, *args: Any) -> Results:
    x, options = _unpack(args)
    return allocate_like(x.v), _empty_state(x, options)


def _step(output_state: Tensor, slots: Tensor | None, *args: Any) -> Tensor:
    """Without a `state` among the inputs, it continues from `output_state`, or from its entries `slots`."""
    x, options = _unpack(args)
    x = x._replace(state=output_state) if x.state is None else x
    if on_kernels(x.q):
        from fla.kernels.recurrence.decode import run

        return run(x, options, output_state, slots=slots)
    if slots is None:
        o, state = torch_backend.recur(x, options)
        output_state.copy_(state)
    else:
        o, state = torch_backend.recur(x._replace(state=output_state.index_select(0, slots)), options)
        output_state.index_copy_(0, slots, state)
    return o


def _backward(
    do: Tensor, d_state: Tensor | None, pairs: Tensor | None, factors: Tensor | None, gk: Any, gv: Any, *args: Any
) -> list[Tensor]:
    """Returns the gradient of each tensor that is present among gk, gv and the inputs, but `cu_seqlens`."""
    x, options = _unpack(args)
    if on_kernels(x.q) and gk is None and gv is None and (x.beta is None or x.beta.dim() == 3):
        return _backward_kernels(*_contiguous(do, d_state), pairs, factors, *_contiguous(*x), *options)

    def run(*leaves: Tensor) -> tuple[Tensor, Tensor]:
        gk_, gv_, *rest = fill_present((gk, gv, *x), leaves)
        return torch_backend.recur(Inputs._make(rest)._replace(cu_seqlens=x.cu_seqlens), options, gk_, gv_)

    return gradients_inside_op(run, present((gk, gv, *x)), (do, d_state))


def _backward_fake(
    do: Tensor, d_state: Tensor | None, pairs: Tensor | None, factors: Tensor | None, gk: Any, gv: Any, *args: Any
) -> list[Tensor]:
    x, _ = _unpack(args)
    return [allocate_like(t) for t in present((gk, gv, *x))]


def _save_chunk(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    x, ctx.options = _unpack(inputs)
    _, _, pairs, factors = output
    ctx.mark_non_differentiable(*present((pairs, factors)))
    ctx.save_for_backward(pairs, factors, *x)


def _differentiate_chunk(ctx: Any, do: Tensor | None, d_state: Tensor | None, *_: Any) -> list[Any]:
    pairs, factors, *tensors = ctx.saved_tensors
    x, d_state = Inputs._make(tensors), d_state if ctx.options.keep_state else None
    return fill_present(x, backward(or_zeros(do, x.v), d_state, pairs, factors, None, None, *x, *ctx.options))


def _save_recurrent(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    gk, gv, *args = inputs
    x, ctx.options = _unpack(args)
    ctx.save_for_backward(gk, gv, *x)


def _differentiate_recurrent(ctx: Any, do: Tensor | None, d_state: Tensor | None) -> list[Any]:
    gk, gv, *tensors = ctx.saved_tensors
    x, d_state = Inputs._make(tensors), d_state if ctx.options.keep_state else None
    return fill_present((gk, gv, *x), backward(or_zeros(do, x.v), d_state, None, None, gk, gv, *x, *ctx.options))


_ARGUMENTS = ", ".join(
    [f"Tensor{'' if name in ('q', 'k', 'v') else '?'} {name}" for name in Inputs._fields]
    + [f"{kind.__name__} {name}" for name, kind in Options.__annotations__.items()]
)
_DECAYS = "Tensor? gk, Tensor? gv"
chunk = Op("recurrence_chunk", f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)", _chunk, _chunk_fake)
recurrent = Op("recurrence_recurrent", f"({_DECAYS}, {_ARGUMENTS}) -> (Tensor, Tensor)", _recurrent, _recurrent_fake)
step = Op(
    "recurrence_step",
    f"(Tensor(a!) output_state, Tensor? slots, {_ARGUMENTS}) -> Tensor",
    _step,
    lambda output_state, slots, q, k, v, *rest: allocate_like(v),
    mutates=("output_state",),
)
backward = Op(
    "recurrence_backward",
    f"(Tensor do, Tensor? d_state, Tensor? pairs, Tensor? factors, {_DECAYS}, {_ARGUMENTS}) -> Tensor[]",
    _backward,
    _backward_fake,
)
chunk.register_autograd(_differentiate_chunk, _save_chunk)
recurrent.register_autograd(_differentiate_recurrent, _save_recurrent)
