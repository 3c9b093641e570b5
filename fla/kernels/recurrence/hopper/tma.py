"""The TMA unit, and the barriers that wait for it and for other warps.

Gluon orders nothing that is asynchronous. A buffer is handed on only after `sync`, since one thread signals for all.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fla.kernels.common.triton_internals import reinterpret, thread_barrier, tma_load, tma_store
from fla.kernels.recurrence.hopper.tiles import CHUNK, TILE, square
from fla.kernels.recurrence.portable import tiles

SQUARE_BYTES = gl.constexpr(64 * 64 * 2)
TABLE_BYTES = gl.constexpr(tiles.FACTORS * 64 * 4)
FAR = gl.constexpr(2**30)
TOKEN_BOX = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=4))
HEAD_BOX = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=5))
TABLE_BOX = gl.constexpr(gl.NVMMASharedLayout(0, 32))


class Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """The two functions below meet Triton's checks, which cost more host time than a launch."""


def token_descriptor(x: Tensor) -> Descriptor:
    """Squares of a [B, T, heads, size] tensor. The GPU reads zeros past a chunk's last token, and writes nothing.

    For that, `token_box` puts the last token at the end of the third axis. The first two undo the shift, modulo 2^64.
    """
    row, far = x.shape[2] * x.shape[3], FAR.value
    return Descriptor(x, [far + 1, 2**31 - 1, far, row], [2**34 - row, row, row, 1], [1, 1, 64, 64], TOKEN_BOX.value)


def head_descriptor(x: Tensor) -> Descriptor:
    """As `token_descriptor`, with both squares of a head of 128 in one copy."""
    row, far = x.shape[2] * x.shape[3], FAR.value
    shape, strides = [far + 1, 2**31 - 1, row // 64, far, 64], [2**34 - row, row, 64, row, 1]
    return Descriptor(x, shape, strides, [1, 1, 2, 64, 64], HEAD_BOX.value)


def matrix_descriptor(x: Tensor, rows: int, columns: int) -> Descriptor:
    """Whole matrices of a stack."""
    return Descriptor(x, [x.numel() // columns, columns], [columns, 1], [rows, columns], TILE.value)


def workspace_descriptor(x: Tensor, columns: int) -> Descriptor:
    """Squares of a stack of bfloat16 matrices, or a chunk's table of float32 factors."""
    block, layout = ([64, 64], TILE) if x.element_size() == 2 else ([tiles.FACTORS.value, 64], TABLE_BOX)
    return Descriptor(x, [x.numel() // columns, columns], [columns, 1], block, layout.value)


@gluon.jit
def token_box(start, tokens, column):
    tokens = gl.minimum(tokens, CHUNK)
    return FAR, start + tokens, FAR - tokens, column


@gluon.jit
def fetch_tokens(source, start, tokens, column, barrier, target):
    box = reinterpret(target, gl.bfloat16, [1, 1, 64, 64], TOKEN_BOX)
    tma_load(source, token_box(start, tokens, column), barrier, box)


@gluon.jit
def fetch_head(source, token, left, head, barrier, target):
    for part in gl.static_range(target.shape[1] // 64):
        fetch_tokens(source, token, left, head * target.shape[1] + 64 * part, barrier, square(target, part))


@gluon.jit
def fetch_matrix(source, cell, barrier, target):
    DOWN: gl.constexpr = target.shape[0] // 64
    for index in gl.static_range(DOWN * target.shape[1] // 64):
        corner = cell * target.shape[0] + index % DOWN * 64, index // DOWN * 64
        tma_load(source, corner, barrier, square(target, index))


@gluon.jit
def send_tokens(target, start, tokens, column, source):
    box = reinterpret(source, gl.bfloat16, [1, 1, 64, 64], TOKEN_BOX)
    tma_store(target, token_box(start, tokens, column), box)


@gluon.jit
def head_box(start, tokens, head):
    far, end, first, _column = token_box(start, tokens, 0)
    return far, end, 2 * head, first, 0


@gluon.jit
def fetch_whole_head(source, start, tokens, head, barrier, target):
    """Through a `head_descriptor`. It does nothing if there are no tokens."""
    box = reinterpret(target, gl.bfloat16, [1, 1, 2, 64, 64], HEAD_BOX)
    tma_load(source, head_box(start, tokens, head), barrier, box, tokens > 0)


@gluon.jit
def send_whole_head(target, start, tokens, head, source):
    tma_store(target, head_box(start, tokens, head), reinterpret(source, gl.bfloat16, [1, 1, 2, 64, 64], HEAD_BOX))


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def retire(barriers):
    """Every barrier needs this at the kernel's end, even one that nothing waits for.

    Triton gives an unused barrier's memory to other data. The GPU writes the barrier back over that data when another
    process preempts the kernel.
    """
    COUNT: gl.constexpr = barriers.shape[0]
    for index in gl.static_range(COUNT):
        mbarrier.invalidate(barriers.index(index))


@gluon.jit
def wait_for(barriers, EVENT: gl.constexpr, step):
    """An event's barriers serve the steps in turn. The round before the first step has passed."""
    COUNT: gl.constexpr = barriers[EVENT].shape[0]
    mbarrier.wait(barriers[EVENT].index((step + COUNT) % COUNT), (step + COUNT) // COUNT + 1 & 1)


@gluon.jit
def expecting(barriers, EVENT: gl.constexpr, step, BYTES: gl.constexpr, wanted=True):
    barrier = barriers[EVENT].index(step % barriers[EVENT].shape[0])
    mbarrier.expect(barrier, BYTES, wanted)
    return barrier


@gluon.jit
def arrive(barriers, EVENT: gl.constexpr, step):
    mbarrier.arrive(barriers[EVENT].index(step % barriers[EVENT].shape[0]))


@gluon.jit
def sync():
    """Waits for the partition's warps."""
    thread_barrier()


@gluon.jit
def publish():
    """Shows what the partition stored to the tensor cores and the TMA unit."""
    fence_async_shared()
    sync()
