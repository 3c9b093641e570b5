"""Launches the chunked kernels in order, and owns the buffers between them."""

from functools import cache, cached_property
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.kernels.args import Inputs, Options
from fla.kernels.common.launch import ceil_div, launch
from fla.kernels.common.rowwise import dense, sum_rows
from fla.kernels.common.varlen import count_slots
from fla.kernels.recurrence.portable.channel_decay import span_tables
from fla.kernels.recurrence.portable.gradients import GROUP, WARPS, key_gradients, pair_gradients
from fla.kernels.recurrence.portable.input_gradients import gate_gradients, norm_gradients
from fla.kernels.recurrence.portable.prepare import prepare_chunks
from fla.kernels.recurrence.portable.scan import chain_segments, scan_backward, scan_forward
from fla.kernels.recurrence.schedule import shared_plan

CHAIN_ROWS = 16
NORM_TOKENS = 16


def forward(x: Inputs, options: Options) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """Returns the output, the final state if it is wanted, and the two workspaces."""
    run = Run(x, options)
    o = torch.empty_like(run.x.v)
    last = run.new_state() if options.keep_state else None
    if run.hopper and run.hopper.fuses_forward(run.plan):
        run.hopper.forward(run, o, last)
    else:
        run.prepare(o)
        run.scan(scan_forward, run.x.v, run.starts(run.x.state), last, o, None, None)
    if run.plan.padded:
        o, last = _crop(o, x.v.shape), _crop(last, x.state_shape(options.v_first))
    return o, last, run.pairs, run.factors


def backward(
    x: Inputs, options: Options, do: Tensor, d_last: Tensor | None, pairs: Tensor | None, factors: Tensor | None
) -> list[Tensor | None]:
    """Returns a gradient for each of the inputs, or None. Without the workspaces, it makes them first."""
    run = Run(x, options, pairs if options.keep_work else None, factors)
    if pairs is None or not options.keep_work:
        run.prepare(None)
    plan, sizes, (q, k, v, g, beta, A_log, dt_bias, state, offsets, p, b) = run.plan, run.plan.tiling.sizes, run.x
    do, d_last = _fit(do, v.shape), None if d_last is None else _fit(d_last, run.x.state_shape(options.v_first))
    dq, dk, dv, dg, d_beta, dp, db = [None if t is None else torch.empty_like(t) for t in (q, k, v, g, beta, p, b)]
    d_first = None if state is None else run.new_state()
    parts, by_warp = ceil_div(sizes["K"], plan.tiling.keys["BK"]), bool(run.hopper) and plan.tiling.hopper_values
    term_rows = GROUP.value * (1 + parts) + WARPS.value * by_warp
    terms = run.factors.new_empty(plan.writes, plan.cells * term_rows * sizes["CHUNK"])
    sums = None  # of the gradients of A_log and dt_bias, over each chunk
    if options.gate != "given":
        shape = (plan.slots, plan.heads, 2)
        sums = terms.new_zeros(*shape, sizes["K"]) if x.by_channel else terms.new_empty(*shape, 1)

    (states, errors), starts, d_states, d_written = run.rebuild(), run.starts(d_last, do), None, None
    if not (run.hopper and run.hopper.fuses_backward(plan)):
        d_states, d_written = torch.empty_like(states), None if errors is None else torch.empty_like(errors)
        run.scan(scan_backward, do, starts, d_first, dv, d_states, d_written)
    if run.hopper and by_warp:
        run.hopper.gradients(run, do, states, errors, d_states, d_written, starts, d_first, dq, dk, dv, terms)
    else:
        run.gradients(do, states, errors, d_states, d_written, (dq, dk, dp, db, dg), terms, sums, parts)
    launch(
        gate_gradients, plan.cells, terms, g, beta, A_log, dt_bias, offsets, dq, dk, dp, db, dv, dg, d_beta, sums,
        options.lower_bound, plan.sequences, plan.length, **sizes, PARTS=parts, GATE=options.gate,
        BETA_RANGE=options.beta_range, BY_CHANNEL=x.by_channel, PROBE_FIRST=options.probe_first,
        ERASE=options.erase, BY_WARP=by_warp, num_warps=1,
    )  # fmt: skip
    gates: tuple[Tensor | None, ...] = (None, None)
    if sums is not None:
        sum_rows(sums, total := sums.new_empty(sums.shape[1:]))
        by_rate, by_bias = (total[..., : x.q.shape[3]] if plan.padded else total).unbind(1)
        gates = by_rate.sum(1), by_bias.flatten().clone()
    gradients = [dq, dk, dv, dg, d_beta, *gates, d_first, None, dp, db]
    if plan.padded or sums is not None or state is not None:  # the others already have their inputs' dtypes
        gradients = [None if t is None or d is None else _like(d, t) for t, d in zip(x, gradients, strict=True)]
    return gradients


class Run:
    """The inputs as the kernels need them, and the launches that the two passes share."""

    def __init__(self, x: Inputs, options: Options, pairs: Tensor | None = None, factors: Tensor | None = None) -> None:
        self.options, self.plan = options, (plan := shared_plan(x, options.erase))
        self.x = x = _fit_inputs(x, plan.tiling.sizes, options.v_first) if plan.padded or not _dense(x) else x
        self.pairs, self.factors = plan.workspaces(x.q) if pairs is None or factors is None else (pairs, factors)
        self.second_pairs = None if x.direction is None else self.pairs[plan.pair_size :]
        self.scaled = self.pairs[plan.writes * plan.pair_size :] if x.by_channel else None
        self.maps = self.factors[plan.factor_size :] if plan.segments > 1 else None
        # The copy engine cannot describe an empty tensor.
        wanted = plan.tiling.hopper_keys or plan.tiling.hopper_values
        self.hopper = _hopper_passes() if wanted and plan.length and plan.sequences else None

    @cached_property
    def spans(self) -> tuple[Tensor | None, Tensor | None]:
        return span_tables(self.x.q, self.plan.tiling.sizes["CHUNK"]) if self.x.by_channel else (None, None)

    def ends(self, first: Tensor | None, last: Tensor | None) -> tuple[Tensor, Tensor, int, int]:
        """An absent state is a run-time flag and a stand-in pointer, so that it needs no kernel of its own."""
        pointers = self.factors if first is None else first, self.factors if last is None else last
        return *pointers, int(first is not None), int(last is not None)

    def new_state(self, copies: int = 1) -> Tensor:
        sequences, *rest = self.x.state_shape(self.options.v_first)
        return self.factors.new_empty(sequences * copies, *rest)

    def prepare(self, o: Tensor | None) -> None:
        if self.hopper and self.plan.tiling.hopper_keys:
            self.hopper.prepare(self, o)
        else:
            self._prepare_plainly(o)
        if self.maps is not None:
            self.scan(scan_forward, self.x.v, None, None, None, None, None, maps=self.maps, slices=self.plan.map_slices)

    def _prepare_plainly(self, o: Tensor | None) -> None:
        x, plan, options = self.x, self.plan, self.options
        for second, key in enumerate((x.k,) if x.direction is None else (x.direction, x.k)):
            launch(
                prepare_chunks, plan.cells, x.q, key, x.probe, x.g, x.beta, x.A_log, x.dt_bias, x.offsets,
                self.spans[0], self.second_pairs if second else self.pairs, self.scaled, self.factors, o, options.scale,
                options.lower_bound, plan.sequences, plan.length, **plan.tiling.sizes, **plan.tiling.prepare,
                NORMALIZE=options.normalize, GATE=options.gate, BETA_RANGE=options.beta_range, SECOND=second,
                PROBE_FIRST=options.probe_first,
            )  # fmt: skip

    def rebuild(self, last: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The state that enters each chunk, and with an erase each token's error."""
        size = self.plan.cells * self.plan.tiling.rows
        states = self.pairs.new_empty(size * self.plan.tiling.scan["BK"])
        errors = self.pairs.new_empty(size * self.plan.tiling.sizes["CHUNK"]) if self.options.erase else None
        self.scan(scan_forward, self.x.v, self.starts(self.x.state), last, None, states, errors)
        return states, errors

    def gradients(
        self, do: Tensor, states: Tensor, errors: Tensor | None, d_states: Tensor | None, d_written: Tensor | None,
        results: tuple[Tensor | None, ...], terms: Tensor, sums: Tensor | None, parts: int,
    ) -> None:  # fmt: skip
        """Fills `results` and `terms` from what the two scans wrote."""
        x, plan, options, sizes = self.x, self.plan, self.options, self.plan.tiling.sizes
        (q, k, v, g, _, A_log, dt_bias, _, offsets, p, b), (dq, dk, dp, db, dg) = x, results
        rows, width = plan.tiling.rows, plan.tiling.scan["BK"]
        d_pairs = self.pairs.new_empty(plan.pair_size)
        shared = {**sizes, "ROWS": rows, "PROBE_FIRST": options.probe_first}
        tiles = plan.slots * sizes["H"] * parts
        blocks = q.new_empty(tiles, dtype=torch.int32) if x.by_channel else None
        writes: list[tuple[Any, ...]] = [(k, dk, states, errors, terms)]
        if b is not None:
            writes = [(b, db, states, errors, terms), (k, dk, None, None, terms[1])]
        for key, d_key, entering, written, own_terms in writes:
            launch(
                pair_gradients, plan.cells, q, key, p, v, do, written, d_written, self.factors, offsets, d_pairs,
                own_terms, options.scale, plan.sequences, plan.length, **shared, **plan.tiling.pairs, PARTS=parts,
                DECAYS=g is not None,
            )  # fmt: skip
            for steep in (False, True) if x.by_channel else (False,):
                launch(
                    key_gradients, tiles, q, key, p, v, g if x.by_channel else None, A_log, dt_bias, do, entering,
                    d_states, written, d_written, d_pairs, self.factors, offsets, dq, d_key, dp, dg, own_terms, sums,
                    blocks, *self.spans, options.scale, options.lower_bound, plan.sequences, plan.length, **shared,
                    **plan.tiling.keys, COLUMNS=width, PROJECT=options.normalize and parts == 1, GATE=options.gate,
                    STEEP=steep,
                )  # fmt: skip
        if options.normalize and parts > 1:
            slots = count_slots(q.shape[0], plan.length, offsets, NORM_TOKENS)
            launch(
                norm_gradients, slots * sizes["H"], q, k, offsets, dq, dk, plan.sequences, plan.length, H=sizes["H"],
                K=sizes["K"], TOKENS=NORM_TOKENS, COLUMNS=width,
            )  # fmt: skip

    def scan(
        self, kernel: object, values: Tensor, first: Tensor | None, last: Tensor | None, *results: Tensor | None,
        maps: Tensor | None = None, slices: int | None = None,
    ) -> None:  # fmt: skip
        x, plan = self.x, self.plan
        key, second_key = (x.k, None) if x.direction is None else (x.direction, x.k)
        probe = x.k if x.by_channel and self.options.erase else x.probe  # by channel, only its presence counts
        launch(
            kernel, plan.sequences * plan.segments * plan.heads * (slices or plan.slices), x.q, key, probe, second_key,
            values, self.pairs, self.second_pairs, self.scaled, self.factors, x.offsets, *self.ends(first, last),
            *results, maps, self.options.scale, plan.sequences, plan.length, plan.segments, **plan.tiling.sizes,
            **plan.tiling.scan, ROWS=plan.tiling.rows, V_FIRST=self.options.v_first,
        )  # fmt: skip

    def starts(self, first: Tensor | None, do: Tensor | None = None) -> Tensor | None:
        """The state that each segment starts from; with `do`, the gradient that each starts back from."""
        if self.maps is None:
            return first
        plan, sizes, width = self.plan, self.plan.tiling.sizes, self.plan.tiling.scan["BK"]
        starts, rows, reverse_maps = self.new_state(plan.segments), plan.tiling.scan["BV"], None
        if do is not None:
            reverse_maps = starts.new_empty(starts.shape[0] * plan.heads * plan.tiling.rows * width)
            self.scan(scan_backward, do, None, None, None, None, None, maps=reverse_maps)
        launch(
            chain_segments, plan.sequences * plan.heads * ceil_div(sizes["V"], CHAIN_ROWS), self.maps, reverse_maps,
            starts if first is None else first, starts, plan.segments, int(first is not None),
            HV=plan.heads, K=sizes["K"], V=sizes["V"], BK=width, BV=CHAIN_ROWS, ROWS=plan.tiling.rows,
            MAP_ROWS=plan.map_slices * rows, V_FIRST=self.options.v_first, num_warps=8, num_stages=1,
        )  # fmt: skip
        return starts


@cache
def _hopper_passes() -> Any:
    return import_module("fla.kernels.recurrence.hopper.passes")  # not every release of Triton can


def _dense(x: Inputs) -> bool:
    return not [t for t in x if t is not None and (t.data_ptr() % 16 or not t.is_contiguous())]


def _fit_inputs(x: Inputs, sizes: dict[str, Any], v_first: bool) -> Inputs:
    """All contiguous, and those with channels as `_fit` leaves them."""
    keys = sizes["K"]
    q, k, p, b = (_fit(t, (*x.q.shape[:3], keys)) for t in (x.q, x.k, x.probe, x.direction))
    v, g, bias = _fit(x.v, (*x.v.shape[:3], sizes["V"])), x.g, x.dt_bias
    if x.by_channel:
        g = _fit(g, (*v.shape[:3], keys))
        if bias is not None and keys != x.q.shape[3]:
            bias = F.pad(bias.reshape(v.shape[2], -1), (0, keys - x.q.shape[3])).flatten()
    fitted = Inputs._make((q, k, v, *map(dense, (g, x.beta, x.A_log, bias, None, x.offsets)), p, b))
    return fitted._replace(state=_fit(x.state, fitted.state_shape(v_first)))


def _like(gradient: Tensor, x: Tensor) -> Tensor:
    gradient = _crop(gradient, x.shape)
    return gradient if gradient.dtype == x.dtype else gradient.to(x.dtype)


def _fit(x: Tensor | None, shape: tuple[int, ...]) -> Any:
    """Contiguous, aligned to 16 bytes, and with zeros up to `shape` on the last two axes."""
    if x is None:
        return None
    if x.shape != shape:
        x = F.pad(x, (0, shape[3] - x.shape[3], 0, shape[2] - x.shape[2]))
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def _crop(x: Tensor | None, shape: tuple[int, ...]) -> Any:
    if x is None or x.shape == shape:
        return x
    return x[..., : shape[2], : shape[3]].clone(memory_format=torch.contiguous_format)
