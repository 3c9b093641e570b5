"""What the kernels for a decay per channel share: a chunk is four blocks of 16 tokens, which a warp multiplies alone.

Two tokens of one block belong to one of the four levels of `portable/channel_decay.py`. Between blocks, the decay is
that to the end of the earlier one, over the whole blocks between, and from the start of the later one. None of these
factors exceeds 1, whatever the gates.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.kernels.common.triton_internals import reinterpret
from fla.kernels.recurrence.hopper.wy_solve import BLOCK, BY_STRIP, joined

LEVELS = gl.constexpr(4)


@gluon.jit
def nth_block(memory, index):
    """The 16 x 16 blocks count down each strip in turn."""
    COUNT: gl.constexpr = memory.shape[0] * memory.shape[1] // (BLOCK * BLOCK)
    return reinterpret(memory, memory.dtype, [COUNT, BLOCK, BLOCK], BY_STRIP).index(index)


@gluon.jit
def from_strips(x, LAYOUT: gl.constexpr):
    return gl.convert_layout(joined(x), LAYOUT, assert_trivial=True)
