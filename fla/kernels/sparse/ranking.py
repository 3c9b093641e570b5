"""Scores as integers, so that they can be searched bit by bit and joined to an index."""

import triton
import triton.language as tl


@triton.jit
def sortable(scores):
    """int32 in the order of the float32 `scores`. Both zeros are equal."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
