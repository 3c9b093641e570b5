"""Launches the portable kernels."""

from typing import Any

import torch
from torch import Tensor

from fla.kernels.common.launch import ceil_div, launch
from fla.kernels.common.varlen import count_slots
from fla.kernels.recurrence.portable.gradients import key_gradients, pair_gradients
from fla.kernels.recurrence.portable.input_gradients import gate_gradients, norm_gradients
from fla.kernels.recurrence.portable.prepare import prepare_chunks
from fla.kernels.recurrence.portable.scan import chain_segments, scan_backward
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
    *results: Tensor | None,
    maps: Tensor | None = None,
    slices: int | None = None,
) -> None:
    """Runs `scan_forward` or `scan_backward` from the state `first` to `last`. `results` are its three outputs."""
    x, plan = run.x, run.plan
    key, second_key = (x.k, None) if x.direction is None else (x.direction, x.k)
    probe = x.k if x.by_channel and run.options.erase else x.probe  # by channel, only its presence counts
    launch(
        kernel, plan.sequences * plan.segments * plan.heads * (slices or plan.slices), x.q, key, probe, second_key,
        values, run.pairs, run.second_pairs, run.scaled, run.factors, x.cu_seqlens, *run.ends(first, last), *results,
        maps, run.options.scale, plan.sequences, plan.length, plan.segments, **plan.tiling.sizes, **plan.tiling.scan,
        ROWS=plan.tiling.rows, V_FIRST=run.options.v_first,
    )  # fmt: skip


def segment_starts(run: Run, first: Tensor | None, do: Tensor | None = None) -> Tensor | None:
    """The state that each segment starts from; with `do`, the gradient that each starts back from."""
    if run.maps is None:
        return first
    plan, sizes, width = run.plan, run.plan.tiling.sizes, run.plan.tiling.scan["BK"]
    starts, rows, reverse_maps = run.new_state(plan.segments), plan.tiling.scan["BV"], None
    if do is not None:
        reverse_maps = starts.new_empty(starts.shape[0] * plan.heads * plan.tiling.rows * width)
        scan(run, scan_backward, do, None, None, None, None, None, maps=reverse_maps)
    launch(
        chain_segments, plan.sequences * plan.heads * ceil_div(sizes["V"], CHAIN_ROWS), run.maps, reverse_maps,
        starts if first is None else first, starts, plan.segments, int(first is not None), HV=plan.heads, K=sizes["K"],
        V=sizes["V"], BK=width, BV=CHAIN_ROWS, ROWS=plan.tiling.rows, MAP_ROWS=plan.map_slices * rows,
        V_FIRST=run.options.v_first, num_warps=8, num_stages=1,
    )  # fmt: skip
    return starts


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
        **plan.tiling.sizes, PARTS=plan.tiling.key_parts, GATE=options.gate, BETA_RANGE=options.beta_range,
        BY_CHANNEL=x.by_channel, PROBE_FIRST=options.probe_first, ERASE=options.erase,
        BY_WARP=run.schedule.backward != "portable", num_warps=1,
    )  # fmt: skip
