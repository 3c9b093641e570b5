"""The forward and the backward pass: runs the kernels of a schedule in order, and owns the buffers between them."""

from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from fla.kernels.args import Inputs, Options
from fla.kernels.recurrence.gate_parameters import gate_parameter_gradients
from fla.kernels.recurrence.padding import crop, pad
from fla.kernels.recurrence.portable import passes as portable
from fla.kernels.recurrence.portable.gradients import GROUP, WARPS
from fla.kernels.recurrence.portable.scan import scan_backward, scan_forward
from fla.kernels.recurrence.run import Gradients, Run, Scans


def forward(x: Inputs, options: Options) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """Returns the output, the final state if it is wanted, and the two workspaces."""
    run = Run(x, options)
    o = torch.empty_like(run.x.v)
    last = run.new_state() if options.keep_state else None
    if run.schedule.forward == "fused":
        if run.plan.cuts.number:
            _hopper().prepare(run, None, longer_than=run.plan.cuts.longest)
            portable.find_states_at_cuts(run)
        _hopper().forward(run, o, last)
    else:
        prepare(run, o)
        _scan_forward(run, last, o, None, None)
    if run.plan.padded:
        o, last = crop(o, x.v.shape), crop(last, x.state_shape(options.v_first))
    return o, last, run.pairs, run.factors


def backward(
    x: Inputs, options: Options, do: Tensor, d_last: Tensor | None, pairs: Tensor | None, factors: Tensor | None
) -> list[Tensor | None]:
    """Returns a gradient for each of the inputs, or None. Without the workspaces, it makes them first."""
    run = Run(x, options, pairs if options.keep_work else None, factors)
    if pairs is None or not options.keep_work:
        prepare(run, None)
    do, d_last = pad(do, run.x.v.shape), None if d_last is None else pad(d_last, run.x.state_shape(options.v_first))
    d = _allocate_gradients(run)

    states, errors = rebuild_states(run)
    d_at_cuts, d_states, d_written = _at_cuts(run).gradients_at_cuts(run, do, d_last), None, None
    if run.schedule.backward != "fused":
        d_states, d_written = torch.empty_like(states), None if errors is None else torch.empty_like(errors)
        if run.schedule.scans == "portable":
            portable.scan(run, scan_backward, do, d_last, d.state, d_at_cuts, d.v, d_states, d_written)
        else:
            _hopper_scans(run).scan(run, do, d_last, d.state, d_at_cuts, d.v, d_states, d_written, reverse=True)
    scans = Scans(states, errors, d_states, d_written)
    if run.schedule.backward == "portable":
        portable.gradients(run, do, scans, d)
    elif run.schedule.backward == "chunks":
        _hopper().gradients_by_chunk(run, do, scans, d)
    elif run.schedule.backward == "channel":
        _by_channel().gradients(run, do, scans, d)
    else:
        _hopper().gradients(run, do, scans, d_last, d_at_cuts, d)
    portable.finish_gradients(run, d)

    d_rate, d_bias = (None, None) if d.gate_sums is None else gate_parameter_gradients(x, d.gate_sums)
    gradients = [d.q, d.k, d.v, d.g, d.beta, d_rate, d_bias, d.state, None, d.probe, d.direction]
    if run.plan.padded or d.state is not None:  # the others already have their inputs' dtypes
        gradients = [None if t is None or g is None else _like(g, t) for t, g in zip(x, gradients, strict=True)]
    return gradients


def prepare(run: Run, o: Tensor | None) -> None:
    """Fills the workspaces, and zeroes `o` outside the packed sequences."""
    if run.schedule.prepare == "hopper":
        _hopper().prepare(run, o)
    elif run.schedule.prepare == "channel":
        _by_channel().prepare(run, o)
    else:
        portable.prepare(run, o)
    if run.plan.cuts.number:
        _at_cuts(run).find_states_at_cuts(run)


def rebuild_states(run: Run, last: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """The state that enters each chunk, and for the delta rule each token's error."""
    tiling = run.plan.tiling
    states = run.pairs.new_empty(run.plan.cells * tiling.matrix_size(tiling.rows, tiling.scan["BK"]))
    error_size = run.plan.cells * tiling.matrix_size(tiling.rows, tiling.sizes["CHUNK"])
    errors = run.pairs.new_empty(error_size) if run.options.erase else None
    _scan_forward(run, last, None, states, errors)
    return states, errors


def _scan_forward(run: Run, last: Tensor | None, *results: Tensor | None) -> None:
    """`results` are o, S and E."""
    if run.schedule.scans == "portable":
        portable.scan(run, scan_forward, run.x.v, run.x.state, last, run.at_cuts, *results, None)
    else:
        _hopper_scans(run).scan(run, run.x.v, run.x.state, last, run.at_cuts, *results)


def _allocate_gradients(run: Run) -> Gradients:
    x, plan, sizes = run.x, run.plan, run.plan.tiling.sizes
    term_rows = GROUP.value * (1 + run.term_parts) + WARPS.value * (run.schedule.backward in ("fused", "split"))
    terms = run.factors.new_empty(plan.writes, plan.cells * term_rows * sizes["CHUNK"])
    gate_sums = None
    if run.options.gate != "given":
        shape = (plan.slots, plan.heads, 2)
        gate_sums = terms.new_zeros(*shape, sizes["K"]) if x.by_channel else terms.new_empty(*shape, 1)
    return Gradients(
        q=torch.empty_like(x.q),
        k=torch.empty_like(x.k),
        v=torch.empty_like(x.v),
        g=None if x.g is None else torch.empty_like(x.g),
        beta=None if x.beta is None else torch.empty_like(x.beta),
        state=None if x.state is None else run.new_state(),
        probe=None if x.probe is None else torch.empty_like(x.probe),
        direction=None if x.direction is None else torch.empty_like(x.direction),
        terms=terms,
        gate_sums=gate_sums,
    )


@cache
def _hopper() -> ModuleType:
    return import_module("fla.kernels.recurrence.hopper.passes")  # not every release of Triton can import it


@cache
def _by_channel() -> ModuleType:
    return import_module("fla.kernels.recurrence.hopper.channel_passes")


def _hopper_scans(run: Run) -> ModuleType:
    return _by_channel() if run.schedule.scans == "channel" else _hopper()


def _at_cuts(run: Run) -> ModuleType:
    """The launches that find the states at the cuts, and their gradients."""
    return _by_channel() if run.schedule.scans == "channel" else portable


def _like(gradient: Tensor, x: Tensor) -> Tensor:
    gradient = crop(gradient, x.shape)
    return gradient if gradient.dtype == x.dtype else gradient.to(x.dtype)
