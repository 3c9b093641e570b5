"""The tensors of one call, which the portable and the Hopper kernels share."""

from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from fla.kernels.args import Inputs, Options
from fla.kernels.recurrence.padding import is_aligned, pad_inputs
from fla.kernels.recurrence.portable.channel_decay import span_tables
from fla.kernels.recurrence.schedule import plan_and_schedule


class Run:
    """The inputs as the kernels need them, and the workspaces, which are made unless both are given."""

    def __init__(self, x: Inputs, options: Options, pairs: Tensor | None = None, factors: Tensor | None = None) -> None:
        plan, self.schedule = plan_and_schedule(x, options.erase)
        self.options, self.plan = options, plan
        self.x = x = pad_inputs(x, plan.tiling.sizes, options.v_first) if plan.padded or not is_aligned(x) else x
        self.pairs, self.factors = plan.workspaces(x.q) if pairs is None or factors is None else (pairs, factors)
        self.second_pairs = None if x.direction is None else self.pairs[plan.pair_size :]
        self.scaled = self.pairs[plan.writes * plan.pair_size :] if x.by_channel else None
        self.at_cuts: Tensor | None = None
        self.transitions: Tensor | None = None
        if plan.cuts.number:
            _, self.at_cuts, self.transitions = self.factors.split_with_sizes(plan.float_sizes)

    @cached_property
    def spans(self) -> tuple[Tensor | None, Tensor | None]:
        return span_tables(self.x.q, self.plan.tiling.sizes["CHUNK"]) if self.x.by_channel else (None, None)

    @property
    def term_parts(self) -> int:
        """The tiles of K that each leave their own terms."""
        return self.plan.tiling.key_parts if self.schedule.backward == "portable" else 1

    def ends(self, first: Tensor | None, last: Tensor | None, at_cuts: Tensor | None) -> tuple[Tensor | int, ...]:
        """An absent state is a run-time flag and a stand-in pointer, so that it needs no kernel of its own."""
        pointers = self.factors if first is None else first, self.factors if last is None else last
        return *pointers, int(first is not None), int(last is not None), self.factors if at_cuts is None else at_cuts

    def new_state(self) -> Tensor:
        return self.factors.new_empty(self.x.state_shape(self.options.v_first))


class Scans(NamedTuple):
    """The two scans' results for each chunk, in the symbols of docs/kernels.md."""

    states: Tensor  # S
    errors: Tensor | None  # E, for the delta rule
    d_states: Tensor | None  # dS, unless the fused kernel carries it itself
    d_written: Tensor | None  # Z


class Gradients(NamedTuple):
    """The outputs of the backward kernels."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None
    beta: Tensor | None
    state: Tensor | None
    probe: Tensor | None
    direction: Tensor | None
    terms: Tensor  # each token's partial sums, from which `gate_gradients` makes those of g and beta
    gate_sums: Tensor | None  # of A_log and dt_bias, over each chunk
