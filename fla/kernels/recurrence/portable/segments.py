"""Cuts long sequences into segments that run side by side, and finds the state at each cut.

A sequence of more than `longest` chunks is cut after every `span` of its chunks. Cuts are at least `span` slots apart,
so the one in slots `(n + 1) span` to `(n + 2) span` can be called cut n, and the host can count them without reading
the offsets. Some of those `cuts` do not exist.
"""

import triton
import triton.language as tl

from fla.kernels.common.varlen import locate_chunk, locate_sequence, longest_first
from fla.kernels.recurrence.portable.tiles import load_rows, matmul, store_rows

SEGMENT_SIZES = ["sequences", "length", "cuts", "span", "longest"]


@triton.jit
def locate_cut(cu_seqlens, cut, sequences, length, span, longest, CHUNK: tl.constexpr, lanes=None):
    """Returns the cut's sequence, its chunks before the cut, and all its chunks. Without that cut, none are before."""
    sequence, _, before, after = locate_chunk(cu_seqlens, (cut + 1) * span, sequences, length, CHUNK, lanes)
    skipped, chunks = tl.cdiv(tl.maximum(before, 0) // CHUNK, span) * span, tl.cdiv(before + after, CHUNK)
    return sequence, tl.where((chunks > longest) & (skipped < chunks), skipped, 0), chunks


@triton.jit
def locate_segment(
    cu_seqlens, run, sequences, length, cuts, span, longest, CHUNK: tl.constexpr, BEFORE_CUT: tl.constexpr = False,
    places=None, lanes=None,
):  # fmt: skip
    """The first `cuts` runs take the segment after their cut, or BEFORE_CUT; the others, a sequence's first segment.

    Returns the sequence, or -1 for a cut that does not exist; the segment's first token, size and first slot; and the
    cuts at its start and at its end, each -1 where the sequence starts or ends. Gluon passes its own `places` and
    `lanes`.
    """
    if places is None:
        places = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    if run < cuts:
        sequence, skipped, _chunks = locate_cut(cu_seqlens, run, sequences, length, span, longest, CHUNK, lanes)
    else:
        sequence, skipped = longest_first(cu_seqlens, run - cuts, sequences, length, places), run * 0
    exists = (run >= cuts) | (skipped > 0)
    if BEFORE_CUT:
        skipped -= span
    start, tokens, slot = locate_sequence(cu_seqlens, sequence, length, CHUNK)
    chunks, slot = tl.cdiv(tokens, CHUNK), slot + skipped
    goes_on = (chunks > longest) & (skipped + span < chunks)
    tokens = tl.where(goes_on, span * CHUNK, tokens - skipped * CHUNK)
    opening, closing = tl.where(skipped > 0, slot // span - 1, -1), tl.where(goes_on, slot // span, -1)
    return tl.where(exists, sequence, -1), start + skipped * CHUNK, tokens, slot, opening, closing


@triton.jit(do_not_specialize=SEGMENT_SIZES)
def chain_segments(
    at_cuts, transitions, cu_seqlens, sequences, length, span, longest,
    HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CHUNK: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    V_FIRST: tl.constexpr, REVERSE: tl.constexpr,
):  # fmt: skip
    """Adds to the state at each cut what reaches it from the cut before, in full float32.

    A segment takes the state S to S M + N, and its gradient back by M's transpose. `at_cuts` comes with each N, and
    `transitions` holds the M of the segment that ends at each cut.
    """
    SLICES: tl.constexpr = (V + BV - 1) // BV
    program = tl.program_id(0)
    row, head, cut = program % SLICES * BV, program // SLICES % HV, program // (SLICES * HV)
    _, skipped, chunks = locate_cut(cu_seqlens, cut, sequences, length, span, longest, CHUNK)
    if skipped != span:  # the programs of a sequence's first cut walk all of them
        return
    inner_segments = tl.cdiv(chunks, span) - 2
    at = (cut + inner_segments * REVERSE) * HV + head
    state = load_rows(at_cuts, at, row, V, K, BV, BK, V_FIRST)
    for _step in range(inner_segments):
        if REVERSE:
            transition = tl.trans(load_rows(transitions, at, 0, BK, BK, BK, BK))
            at -= HV
        else:
            at += HV
            transition = load_rows(transitions, at, 0, BK, BK, BK, BK)
        state = matmul(state, transition, load_rows(at_cuts, at, row, V, K, BV, BK, V_FIRST), "tf32x3")
        store_rows(at_cuts, at, state, row, V, K, V_FIRST)
