"""A program's start and end: finding its sequence, and loading and storing its state."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.kernels.common.varlen import read_offset
from fla.kernels.recurrence.hopper.tiles import CHUNK, NARROW, SIZE, WIDE, indices, opaque_zero
from fla.kernels.recurrence.portable.segments import locate_segment

LINE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def locate(cu_seqlens, run, sequences, length, cuts, span, longest, BEFORE_CUT: gl.constexpr = False):
    """As `locate_segment`, with a first token of 32 bits, which the TMA unit takes.

    A cut that does not exist gets no tokens.
    """
    sequence, start, tokens, slot, opening, closing = locate_segment(
        cu_seqlens, run, sequences, length, cuts, span, longest, CHUNK, BEFORE_CUT, indices(64, 64, NARROW),
        gl.arange(0, 128, LINE),
    )  # fmt: skip
    return sequence, start.to(gl.int32), gl.where(sequence < 0, 0, tokens), slot, opening, closing


@gluon.jit
def clear_unused(o, cu_seqlens, sequences, length, WIDTH: gl.constexpr):
    """Zeroes the output of the tokens outside every packed sequence."""
    first, end = read_offset(cu_seqlens, 0, length), read_offset(cu_seqlens, sequences, length)
    end, columns = gl.maximum(first, end), gl.arange(0, 128, LINE)
    for unused in range(gl.program_id(0), length - (end - first), gl.num_programs(0)):
        token = gl.where(unused < first, unused, unused + end - first).to(gl.int64)
        for column in range(0, WIDTH, 128):
            gl.store(o + token * WIDTH + column + columns, 0.0, column + columns < WIDTH)


@gluon.jit
def state_pointers(
    base, index, part, V_FIRST: gl.constexpr, ROWS: gl.constexpr, K: gl.constexpr, V: gl.constexpr, LAYOUT: gl.constexpr
):
    """A part of ROWS values of a state as V x K: one address for each thread, plus constants."""
    VALUE_STRIDE: gl.constexpr = K if V_FIRST else 1
    KEY_STRIDE: gl.constexpr = 1 if V_FIRST else V
    values, keys = indices(ROWS, K, LAYOUT)
    by_thread = (ROWS * part + (values & ~8)) * VALUE_STRIDE + (keys & 6) * KEY_STRIDE + opaque_zero()
    by_register = (values & 8) * VALUE_STRIDE + (keys & ~6) * KEY_STRIDE
    return base + index.to(gl.int64) * (K * V) + by_thread + by_register


@gluon.jit
def state_ends(first, last, has_first, has_last, at_cuts, sequence, head, from_cut, to_cut, HEADS: gl.constexpr):
    """The states that a scan starts from and its index in them, then those that it ends in and its index there.

    Either cut is -1 at an end of the sequence, and an index is negative where there is no state. States are float32.
    """
    source, index = first, sequence
    if from_cut >= 0:
        source, index = at_cuts, from_cut
    has_source, has_target = (has_first != 0) | (from_cut >= 0), (has_last != 0) & (to_cut < 0)
    source_index = gl.where(has_source & (sequence >= 0), index * HEADS + head, -1)
    return source, source_index, last, gl.where(has_target, sequence * HEADS + head, -1)


@gluon.jit
def load_state(
    ends, part, V_FIRST: gl.constexpr, K: gl.constexpr = SIZE, V: gl.constexpr = SIZE, LAYOUT: gl.constexpr = WIDE,
    ROWS: gl.constexpr = 64,
):  # fmt: skip
    states, index, _, _ = ends
    return gl.load(state_pointers(states, index, part, V_FIRST, ROWS, K, V, LAYOUT), index >= 0, 0)


@gluon.jit
def store_state(ends, state, part, V_FIRST: gl.constexpr, V: gl.constexpr = SIZE, LAYOUT: gl.constexpr = WIDE):
    _, _, states, index = ends
    gl.store(state_pointers(states, index, part, V_FIRST, state.shape[0], state.shape[1], V, LAYOUT), state, index >= 0)
