"""Launches the Hopper kernels in place of those of `chunked/passes.py`."""

from typing import TYPE_CHECKING

from torch import Tensor

from fla.kernels.common.launch import ceil_div, launch
from fla.kernels.recurrence.hopper.backward import fused_backward
from fla.kernels.recurrence.hopper.forward import fused_forward
from fla.kernels.recurrence.hopper.prepare import prepare_pairs
from fla.kernels.recurrence.hopper.tma import token_descriptor, workspace_descriptor
from fla.kernels.recurrence.schedule import Plan

if TYPE_CHECKING:
    from fla.kernels.recurrence.passes import Run

WAVES = 4  # of programs that only take gradients, so that uneven sequences even out


def card_share(plan: Plan) -> float:
    """How much of the card is busy if a program takes a whole head. The unfused kernels divide the work further."""
    return plan.sequences * plan.segments * plan.heads / plan.processors


def fuses_forward(plan: Plan) -> bool:
    return plan.tiling.hopper_values and plan.tiling.hopper_keys and plan.segments == 1 and card_share(plan) >= 2 / 3


def fuses_backward(plan: Plan) -> bool:
    """Grouped heads would need a sum across programs."""
    return plan.tiling.hopper_values and plan.heads == plan.tiling.sizes["H"] and card_share(plan) >= 0.4


def forward(run: "Run", o: Tensor, last: Tensor | None) -> None:
    x, plan, options = run.x, run.plan, run.options
    launch(
        fused_forward, plan.sequences * plan.heads, o, *map(token_descriptor, (x.q, x.k, x.v, o)),
        workspace_descriptor(run.pairs, 64), x.g, x.beta, x.A_log, x.dt_bias, x.offsets, run.factors,
        *run.ends(x.state, last), options.scale, options.lower_bound, plan.sequences, plan.length,
        int(options.keep_work), H=plan.tiling.sizes["H"], HV=plan.heads, NORMALIZE=options.normalize, GATE=options.gate,
        BETA_RANGE=options.beta_range, V_FIRST=options.v_first,
    )  # fmt: skip


def prepare(run: "Run", o: Tensor | None) -> None:
    x, plan, options = run.x, run.plan, run.options
    scaled = None if run.scaled is None else workspace_descriptor(run.scaled, 128)
    launch(
        prepare_pairs, plan.cells, run.factors, o, token_descriptor(x.q), token_descriptor(x.k),
        workspace_descriptor(run.pairs, 64), scaled, x.g, x.beta, x.A_log, x.dt_bias, x.offsets, options.scale,
        options.lower_bound, plan.sequences, plan.length, H=plan.tiling.sizes["H"], HV=plan.heads,
        V=plan.tiling.sizes["V"], NORMALIZE=options.normalize, GATE=options.gate, BETA_RANGE=options.beta_range,
        maxnreg=None if x.by_channel else 128,
    )  # fmt: skip


def gradients(
    run: "Run", do: Tensor, states: Tensor, errors: Tensor | None, d_states: Tensor | None, d_written: Tensor | None,
    first: Tensor | None, last: Tensor | None, dq: Tensor, dk: Tensor, dv: Tensor, terms: Tensor,
) -> None:  # fmt: skip
    """Without `d_states`, it also takes the state's gradient from `first` to `last`, and writes `dv`."""
    x, plan, options = run.x, run.plan, run.options
    heads, segments = plan.tiling.sizes["H"], plan.segments
    if d_states is not None:
        segments = max(WAVES * plan.processors // (plan.sequences * heads), 1)
        segments = min(segments, ceil_div(plan.slots, plan.sequences))
    stacks = zip((run.pairs, run.factors, states, errors, d_states, d_written), (64, 64, 128, 64, 128, 64), strict=True)
    workspaces = [None if t is None or not t.numel() else workspace_descriptor(t, columns) for t, columns in stacks]
    tokens = map(token_descriptor, (x.q, x.k, x.v, do, dq, dk, dv))
    launch(
        fused_backward, plan.sequences * segments * heads, terms, *tokens, *workspaces, x.offsets,
        *run.ends(first, last), options.scale, plan.sequences, plan.length, segments, H=heads, HV=plan.heads,
        NORMALIZE=options.normalize, V_FIRST=options.v_first,
    )  # fmt: skip
