"""Launches the Hopper kernels of the delta rule with a decay per channel."""

import torch
from torch import Tensor

from fla.kernels.common.launch import ceil_div, launch
from fla.kernels.recurrence.hopper.channel_gradients import gradients_by_channel
from fla.kernels.recurrence.hopper.channel_prepare import prepare_by_channel
from fla.kernels.recurrence.hopper.channel_scan import scan_by_channel
from fla.kernels.recurrence.hopper.passes import free_cuts
from fla.kernels.recurrence.hopper.tma import head_descriptor, matrix_descriptor, token_descriptor, workspace_descriptor
from fla.kernels.recurrence.portable.passes import chain
from fla.kernels.recurrence.run import Gradients, Run, Scans

PREPARE_PROGRAMS = 3  # to an SM
PREPARE_REGISTERS = 168  # for that many


def prepare(run: Run, o: Tensor | None) -> None:
    x, plan, options = run.x, run.plan, run.options
    assert run.scaled is not None and x.g is not None
    ahead = ceil_div(PREPARE_PROGRAMS * plan.sms, plan.heads) * plan.tiling.sizes["CHUNK"]
    launch(
        prepare_by_channel, plan.cells, run.factors, o, head_descriptor(x.q), head_descriptor(x.k),
        workspace_descriptor(run.pairs, 64), workspace_descriptor(run.scaled, 128), x.g, x.beta, x.A_log, x.dt_bias,
        x.cu_seqlens, options.scale, options.lower_bound, plan.sequences, plan.length, ahead, H=plan.tiling.sizes["H"],
        HV=plan.heads, V=plan.tiling.sizes["V"], NORMALIZE=options.normalize, GATE=options.gate,
        GATE_BYTES=x.g.element_size(), BETA_RANGE=options.beta_range, maxnreg=PREPARE_REGISTERS,
    )  # fmt: skip


def scan(
    run: Run,
    values: Tensor,
    first: Tensor | None,
    last: Tensor | None,
    at_cuts: Tensor | None,
    by_token: Tensor | None = None,
    states: Tensor | None = None,
    errors: Tensor | None = None,
    reverse: bool = False,
) -> None:
    """Scans from the state `first` to `last`, for o, S and E, or in `reverse` dV, dS and Z.

    Without any of those, it finds the segments' maps, for `chain_segments`.
    """
    plan, maps = run.plan, by_token is None and states is None
    assert run.scaled is not None
    transitions = run.transitions if maps and not reverse else None
    runs = plan.cuts.number * (1 if reverse else 2) if maps else plan.cuts.number + plan.sequences
    launch(
        scan_by_channel, runs * plan.heads, *run.ends(None if first is None else first.float(), last, at_cuts),
        token_descriptor(values), workspace_descriptor(run.scaled, 128), workspace_descriptor(run.pairs, 64),
        workspace_descriptor(run.factors, 64), run.x.cu_seqlens,
        None if by_token is None else token_descriptor(by_token),
        None if states is None else workspace_descriptor(states, 128),
        None if errors is None else workspace_descriptor(errors, 64), transitions, plan.sequences, plan.length,
        *plan.cuts, HV=plan.heads, REVERSE=reverse, V_FIRST=run.options.v_first,
    )  # fmt: skip


def find_states_at_cuts(run: Run) -> None:
    """Fills `run.at_cuts` and `run.transitions`."""
    scan(run, run.x.v, run.x.state, None, run.at_cuts)
    chain(run, run.at_cuts, reverse=False)


def gradients_at_cuts(run: Run, do: Tensor, d_last: Tensor | None) -> Tensor | None:
    """The gradient of the state at each cut, if there are any."""
    if run.at_cuts is None:
        return None
    scan(run, do, d_last, None, d_at_cuts := torch.empty_like(run.at_cuts), reverse=True)
    chain(run, d_at_cuts, reverse=True)
    return d_at_cuts


def gradients(run: Run, do: Tensor, scans: Scans, d: Gradients) -> None:
    """Fills dq, dk, dg, its sums and the terms of beta. Grouped heads overwrite S and dS."""
    x, plan, options = run.x, run.plan, run.options
    heads, cuts = plan.tiling.sizes["H"], free_cuts(plan)
    stacks = zip(scans, (128, 64, 128, 64), strict=True)
    matrices = [matrix_descriptor(stack, 128, columns) for stack, columns in stacks if stack is not None]
    kept = [None if t is None or heads == plan.heads else t.view(torch.float32) for t in (scans.states, scans.d_states)]
    launch(
        gradients_by_channel, (cuts.number + plan.sequences) * heads, d.terms,
        *map(head_descriptor, (x.q, x.k, do, d.q, d.k)), workspace_descriptor(run.factors, 64), *matrices, *kept, x.g,
        d.g, x.A_log, x.dt_bias, d.gate_sums, x.cu_seqlens, options.scale, options.lower_bound, plan.sequences,
        plan.length, *cuts, H=heads, HV=plan.heads, TERMS=d.terms.shape[1] // plan.cells, NORMALIZE=options.normalize,
        GATE=options.gate, num_warps=8,
    )  # fmt: skip
