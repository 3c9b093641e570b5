"""Launches the Hopper kernels."""

from torch import Tensor

from fla.kernels.common.launch import ceil_div, launch
from fla.kernels.recurrence.hopper.backward import fused_backward
from fla.kernels.recurrence.hopper.forward import fused_forward
from fla.kernels.recurrence.hopper.gradients import chunk_gradients
from fla.kernels.recurrence.hopper.prepare import prepare_pairs
from fla.kernels.recurrence.hopper.scan import scan_slices
from fla.kernels.recurrence.hopper.tma import head_descriptor, token_descriptor, workspace_descriptor
from fla.kernels.recurrence.plan import Cuts, Plan
from fla.kernels.recurrence.run import Gradients, Run, Scans

WAVES = 4  # of programs that only take gradients, so that uneven sequences even out
PREPARE_REGISTERS = {64: 128, 128: 128, 256: 168}  # by K: as many programs to an SM as its shared memory holds, up to 4


def forward(run: Run, o: Tensor, last: Tensor | None) -> None:
    x, plan, options = run.x, run.plan, run.options
    first = None if x.state is None else x.state.float()
    launch(
        fused_forward, (plan.cuts.number + plan.sequences) * plan.heads, o, *map(head_descriptor, (x.q, x.k, x.v, o)),
        workspace_descriptor(run.pairs, 64), x.g, x.beta, x.A_log, x.dt_bias, x.cu_seqlens, run.factors,
        *run.ends(first, last, run.at_cuts), options.scale, options.lower_bound, plan.sequences, plan.length,
        *plan.cuts, int(options.keep_work), H=plan.tiling.sizes["H"], HV=plan.heads, NORMALIZE=options.normalize,
        GATE=options.gate, BETA_RANGE=options.beta_range, V_FIRST=options.v_first,
    )  # fmt: skip


def prepare(run: Run, o: Tensor | None, longer_than: int = 0) -> None:
    """Fills the workspaces of the sequences that have more than `longer_than` chunks."""
    x, plan, options = run.x, run.plan, run.options
    launch(
        prepare_pairs, plan.cells, run.factors, o, token_descriptor(x.q), token_descriptor(x.k),
        workspace_descriptor(run.pairs, 64), x.g, x.beta, x.A_log, x.dt_bias, x.cu_seqlens, options.scale,
        options.lower_bound, plan.sequences, plan.length, longer_than, H=plan.tiling.sizes["H"], HV=plan.heads,
        K=plan.tiling.sizes["K"], V=plan.tiling.sizes["V"], NORMALIZE=options.normalize, GATE=options.gate,
        BETA_RANGE=options.beta_range, maxnreg=PREPARE_REGISTERS[plan.tiling.sizes["K"]],
    )  # fmt: skip


def free_cuts(plan: Plan) -> Cuts:
    """For programs that only take gradients. No state passes these cuts, so they cost nothing."""
    span = ceil_div(plan.slots * plan.tiling.sizes["H"], WAVES * plan.sms)
    return Cuts((plan.slots - 1) // span, span, span)


def gradients(
    run: Run, do: Tensor, scans: Scans, d_last: Tensor | None, d_at_cuts: Tensor | None, d: Gradients
) -> None:
    """Fills dq, dk and the terms. Without `scans.d_states` it also scans back from `d_last`, for dv and dS."""
    x, plan, options = run.x, run.plan, run.options
    heads, cuts = plan.tiling.sizes["H"], plan.cuts if scans.d_states is None else free_cuts(plan)
    stacks = (
        (run.pairs, 64),
        (run.factors, 64),
        (scans.states, 128),
        (scans.errors, 64),
        (scans.d_states, 128),
        (scans.d_written, 64),
    )
    workspaces = [None if t is None or not t.numel() else workspace_descriptor(t, columns) for t, columns in stacks]
    tokens = map(token_descriptor, (x.q, x.k, x.v, do, d.q, d.k, d.v))
    launch(
        fused_backward, (cuts.number + plan.sequences) * heads, d.terms, *tokens, *workspaces, x.cu_seqlens,
        *run.ends(d_last, d.state, d_at_cuts), options.scale, plan.sequences, plan.length, *cuts, H=heads,
        HV=plan.heads, NORMALIZE=options.normalize, V_FIRST=options.v_first,
    )  # fmt: skip


def scan_tiles(keys: int, reverse: bool) -> dict[str, int]:
    """The groups that scan, the stages that they load ahead, and each group's buffers for results."""
    if keys == 256:  # all that fits in shared memory
        return {"GROUPS": 2, "STAGES": 2, "TURNS": 2}
    # Twice the programs fill the GPU sooner. The scan takes 216 registers, and the loads what that leaves.
    return {"GROUPS": 1, "STAGES": 3, "TURNS": 2 if reverse else 4, "maxnreg": 128}


def scan(
    run: Run,
    values: Tensor,
    first: Tensor | None,
    last: Tensor | None,
    at_cuts: Tensor | None,
    by_token: Tensor | None,
    states: Tensor | None,
    errors: Tensor | None,
    reverse: bool = False,
) -> None:
    """Scans from the state `first` to `last`. The three outputs are o, S and E, or in `reverse` dV, dS and Z."""
    x, plan, sizes = run.x, run.plan, run.plan.tiling.sizes
    tiles = scan_tiles(sizes["K"], reverse)
    launch(
        scan_slices, (plan.cuts.number + plan.sequences) * plan.heads * sizes["V"] // (64 * tiles["GROUPS"]),
        *run.ends(None if first is None else first.float(), last, at_cuts), *map(token_descriptor, (x.q, x.k, values)),
        workspace_descriptor(run.pairs, 64), workspace_descriptor(run.factors, 64),
        None if by_token is None else token_descriptor(by_token),
        None if states is None else workspace_descriptor(states, sizes["K"]),
        None if errors is None else workspace_descriptor(errors, 64), x.cu_seqlens, plan.sequences, plan.length,
        *plan.cuts, H=sizes["H"], HV=plan.heads, K=sizes["K"], V=sizes["V"], REVERSE=reverse,
        V_FIRST=run.options.v_first, **tiles,
    )  # fmt: skip


def gradients_by_chunk(run: Run, do: Tensor, scans: Scans, d: Gradients) -> None:
    """Fills dq, dk and the terms, from what the two scans wrote."""
    x, plan, sizes = run.x, run.plan, run.plan.tiling.sizes
    stacks = zip((run.factors, *scans), (64, sizes["K"], 64, sizes["K"], 64), strict=True)
    workspaces = [workspace_descriptor(stack, columns) for stack, columns in stacks if stack is not None]
    warps = 4 if sizes["K"] == 64 else 8
    launch(
        chunk_gradients, plan.cells, d.terms, *map(token_descriptor, (x.q, x.k, do, d.q, d.k)), *workspaces,
        x.cu_seqlens, run.options.scale, plan.sequences, plan.length, H=sizes["H"], K=sizes["K"], V=sizes["V"],
        WARPS=warps, NORMALIZE=run.options.normalize, num_warps=warps,
    )  # fmt: skip
