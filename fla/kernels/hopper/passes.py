"""Launches the Hopper kernels in place of those of `chunked/passes.py`."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from fla.kernels.chunked.plan import Plan
from fla.kernels.hopper.backward import fused_backward
from fla.kernels.hopper.forward import fused_forward
from fla.kernels.hopper.tiles import token_descriptor, workspace_descriptor
from fla.kernels.launch import ceil_div, launch

if TYPE_CHECKING:
    from fla.kernels.chunked.passes import Run

WAVES = 4  # of programs that only take gradients, so that uneven sequences even out


def forward(run: "Run", o: Tensor, last: Tensor | None) -> None:
    x, plan, options = run.x, run.plan, run.options
    runs, sizes = plan.sequences * plan.segments * plan.heads, plan.tiling.sizes
    described = *map(token_descriptor, (x.q, x.k, x.v, o)), workspace_descriptor(run.pairs, 64)

    def scan(first: Tensor | None, last: Tensor | None, values: int, maps: bool) -> None:
        scans = 2 if plan.segments > 1 or 2 * runs > plan.processors else 1
        launch(
            fused_forward, runs * values // (64 * scans), o, *described, x.g, x.beta, x.A_log, x.dt_bias, x.offsets,
            run.factors, *_ends(run, first, last), int(options.keep_work and not maps), options.lower_bound,
            H=sizes["H"], HV=plan.heads, SCANS=scans, NORMALIZE=options.normalize, GATE=options.gate,
            BETA_RANGE=options.beta_range, V_FIRST=options.v_first, MAPS=maps,
        )  # fmt: skip

    if run.maps is not None:
        scan(None, run.maps, 256, True)
    scan(run.starts(x.state), last, 128, False)


def carries_state(plan: Plan) -> bool:
    """Whether the gradient kernel also scans. A program then has one value head, and they must half fill the card."""
    runs = plan.sequences * plan.segments * plan.heads
    return plan.heads == plan.tiling.sizes["H"] and 5 * runs >= 2 * plan.processors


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
        *_ends(run, first, last, segments), H=heads, HV=plan.heads, NORMALIZE=options.normalize,
        V_FIRST=options.v_first,
    )  # fmt: skip


def _ends(run: "Run", first: Tensor | None, last: Tensor | None, segments: int | None = None) -> tuple[Any, ...]:
    plan = run.plan
    return (
        run.factors if first is None else first, run.factors if last is None else last, run.options.scale,
        plan.sequences, plan.length, segments or plan.segments, int(first is not None), int(last is not None),
    )  # fmt: skip
