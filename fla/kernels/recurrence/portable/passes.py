"""Launches the portable kernels."""

from typing import Any

import torch
from torch import Tensor

from fla.kernels.common.launch import ceil_div, launch
from fla.kernels.common.varlen import count_slots
from fla.kernels.recurrence.portable.gradients import key_gradients, pair_gradients
from fla.kernels.recurrence.portable.input_gradients import gate_gradients, norm_gradients
from fla.kernels.recurrence.portable.prepare import prepare_chunks
from fla.kernels.recurrence.portable.scan import scan_backward, scan_forward
from fla.kernels.recurrence.portable.segments import chain_segments
from fla.kernels.recurrence.run import Gradients, Run, Scans

CHAIN_ROWS = 16
NORM_TOKENS = 16


def prepare(run: Run, o: Tensor | None) -> None:
    x, plan, options, tiling = run.x, run.plan, run.options, run.plan.tiling
    limit = {} if tiling.prepare_registers is None else {"maxnreg": tiling.prepare_registers}  # AMD has no such option
    for second, key in enumerate((x.k,) if x.direction is None else (x.direction, x.k)):
        launch(
            prepare_chunks, plan.cells, x.q, key, x.probe, x.g, x.beta, x.A_log, x.dt_bias, x.cu_seqlens, run.spans[0],
            run.second_pairs if second else run.pairs, run.scaled, run.factors, o, options.scale, options.lower_bound,
            plan.sequences, plan.length, **tiling.sizes, **tiling.prepare, **limit, NORMALIZE=options.normalize,
            GATE=options.gate, BETA_RANGE=options.beta_range, SECOND=second, PROBE_FIRST=options.probe_first,
        )  # fmt: skip


def scan(
    run: Run,
    kernel: object,
    values: Tensor,
    first: Tensor | None,
    last: Tensor | None,
    at_cuts: Tensor | None,
    *results: Tensor | None,
    programs: int | None = None,
) -> None:
    """Runs `scan_forward` or `scan_backward` from the state `first` to `last`. `results` are its outputs."""
    x, plan = run.x, run.plan
    key, second_key = (x.k, None) if x.direction is None else (x.direction, x.k)
    probe = x.k if x.by_channel and run.options.erase else x.probe  # by channel, only its presence counts
    launch(
        kernel, programs or (plan.cuts.number + plan.sequences) * plan.heads * plan.slices, x.q, key, probe, second_key,
        values, run.pairs, run.second_pairs, run.scaled, run.factors, x.cu_seqlens, *run.ends(first, last, at_cuts),
        *results, run.options.scale, plan.sequences, plan.length, *plan.cuts, **plan.tiling.sizes, **plan.tiling.scan,
        ROWS=plan.tiling.rows, V_FIRST=run.options.v_first,
    )  # fmt: skip


def find_states_at_cuts(run: Run) -> None:
    """Fills `run.at_cuts` and `run.transitions`."""
    x, programs = run.x, run.plan.cuts.number * run.plan.heads * run.plan.map_slices
    scan(run, scan_forward, x.v, x.state, None, run.at_cuts, None, None, None, run.transitions, programs=programs)
    chain(run, run.at_cuts, reverse=False)


def gradients_at_cuts(run: Run, do: Tensor, d_last: Tensor | None) -> Tensor | None:
    """The gradient of the state at each cut, if there are any."""
    if run.at_cuts is None:
        return None
    d_at_cuts, programs = torch.empty_like(run.at_cuts), run.plan.cuts.number * run.plan.heads * run.plan.slices
    scan(run, scan_backward, do, d_last, None, d_at_cuts, None, None, None, programs=programs)
    chain(run, d_at_cuts, reverse=True)
    return d_at_cuts


def chain(run: Run, at_cuts: Tensor | None, reverse: bool) -> None:
    plan, sizes = run.plan, run.plan.tiling.sizes
    launch(
        chain_segments, plan.cuts.number * plan.heads * ceil_div(sizes["V"], CHAIN_ROWS), at_cuts, run.transitions,
        run.x.cu_seqlens, plan.sequences, plan.length, plan.cuts.span, plan.cuts.longest, HV=plan.heads, K=sizes["K"],
        V=sizes["V"], CHUNK=sizes["CHUNK"], BK=plan.tiling.scan["BK"], BV=CHAIN_ROWS, V_FIRST=run.options.v_first,
        REVERSE=reverse, num_warps=8, num_stages=1,
    )  # fmt: skip


def gradients(run: Run, do: Tensor, scans: Scans, d: Gradients) -> None:
    """Fills the gradients of all that is as wide as k, and the terms, from what the two scans wrote."""
    x, plan, options, sizes = run.x, run.plan, run.options, run.plan.tiling.sizes
    width, parts = plan.tiling.scan["BK"], plan.tiling.key_parts
    d_pairs = run.pairs.new_empty(plan.pair_size)
    shared = {**sizes, "ROWS": plan.tiling.rows, "PROBE_FIRST": options.probe_first}
    tiles = plan.slots * sizes["H"] * parts
    blocks = x.q.new_empty(tiles, dtype=torch.int32) if x.by_channel else None
    writes: list[tuple[Any, ...]] = [(x.k, d.k, scans.states, scans.errors, d.terms)]
    if x.direction is not None:
        writes = [(x.direction, d.direction, scans.states, scans.errors, d.terms), (x.k, d.k, None, None, d.terms[1])]
    for key, d_key, entering, written, terms in writes:
        launch(
            pair_gradients, plan.cells, x.q, key, x.probe, x.v, do, written, scans.d_written, run.factors, x.cu_seqlens,
            d_pairs, terms, options.scale, plan.sequences, plan.length, **shared, **plan.tiling.pairs,
            BY_CHANNEL=x.by_channel, PARTS=parts, DECAYS=x.g is not None,
        )  # fmt: skip
        for steep in (False, True) if x.by_channel else (False,):
            launch(
                key_gradients, tiles, x.q, key, x.probe, x.v, x.g if x.by_channel else None, x.A_log, x.dt_bias, do,
                entering, scans.d_states, written, scans.d_written, d_pairs, run.factors, x.cu_seqlens, d.q, d_key,
                d.probe, d.g, terms, d.gate_sums, blocks, *run.spans, options.scale, options.lower_bound,
                plan.sequences, plan.length, **shared, **plan.tiling.keys, COLUMNS=width,
                PROJECT=options.normalize and parts == 1, GATE=options.gate, STEEP=steep,
            )  # fmt: skip
    if options.normalize and parts > 1:
        slots = count_slots(x.q.shape[0], plan.length, x.cu_seqlens, NORM_TOKENS)
        launch(
            norm_gradients, slots * sizes["H"], x.q, x.k, x.cu_seqlens, d.q, d.k, plan.sequences, plan.length,
            H=sizes["H"], K=sizes["K"], TOKENS=NORM_TOKENS, COLUMNS=width,
        )  # fmt: skip


def finish_gradients(run: Run, d: Gradients) -> None:
    """Sums the terms into the gradients of g and beta, and zeroes every gradient outside the packed sequences."""
    x, plan, options = run.x, run.plan, run.options
    launch(
        gate_gradients, plan.cells, d.terms, x.g, x.beta, x.A_log, x.dt_bias, x.cu_seqlens, d.q, d.k, d.probe,
        d.direction, d.v, d.g, d.beta, d.gate_sums, options.lower_bound, plan.sequences, plan.length,
        **plan.tiling.sizes, PARTS=run.term_parts, GATE=options.gate, BETA_RANGE=options.beta_range,
        BY_CHANNEL=x.by_channel, PROBE_FIRST=options.probe_first, ERASE=options.erase,
        BY_WARP=run.schedule.backward in ("fused", "split"), num_warps=1,
    )  # fmt: skip
