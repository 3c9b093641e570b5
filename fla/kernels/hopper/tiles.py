"""Layouts, copies and barriers that the Hopper kernels share.

Gluon orders nothing that is asynchronous. A buffer is handed on only after `sync`, since one thread signals for all.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fla.kernels.chunked import tiles
from fla.kernels.chunked.scan import locate_segment
from fla.kernels.ragged import read_offset

CHUNK = gl.constexpr(64)
SIZE = gl.constexpr(128)  # K and V
SQUARE_BYTES = gl.constexpr(64 * 64 * 2)
TABLE_BYTES = gl.constexpr(tiles.FACTORS * 64 * 4)
FAR = gl.constexpr(2**30)

TILE = gl.constexpr(gl.NVMMASharedLayout(128, 16))  # 64 columns of all rows, then the next 64
TOKEN_BOX = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=4))
TABLE_BOX = gl.constexpr(gl.NVMMASharedLayout(0, 32))
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
LINE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
NARROW = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))  # of a product with 64 columns
WIDE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))


class Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """The two functions below meet Triton's checks, which cost more host time than a launch."""


def token_descriptor(x: Tensor) -> Descriptor:
    """Squares of a [B, T, heads, 128] tensor. The card reads zeros past a chunk's last token, and writes nothing.

    For that, `token_box` puts the last token at the end of the third axis. The first two undo the shift, modulo 2^64.
    """
    row, far = x.shape[2] * x.shape[3], FAR.value
    return Descriptor(x, [far + 1, 2**31 - 1, far, row], [2**34 - row, row, row, 1], [1, 1, 64, 64], TOKEN_BOX.value)


def workspace_descriptor(x: Tensor, columns: int) -> Descriptor:
    """Squares of a stack of bfloat16 matrices, or a chunk's table of float32 factors."""
    block, layout = ([64, 64], TILE) if x.element_size() == 2 else ([tiles.FACTORS.value, 64], TABLE_BOX)
    return Descriptor(x, [x.numel() // columns, columns], [columns, 1], block, layout.value)


@gluon.jit
def token_box(start, tokens, column):
    tokens = gl.minimum(tokens, CHUNK)
    return FAR, start + tokens, FAR - tokens, column


@gluon.jit
def square(tile, index):
    """The 64 x 64 part of a tile that one copy fills. They count down each column of squares in turn."""
    COUNT: gl.constexpr = tile.shape[0] * tile.shape[1] // (64 * 64)
    return tile._reinterpret(tile.dtype, [COUNT, 64, 64], TILE).index(index)


@gluon.jit
def fetch_tokens(source, start, tokens, column, barrier, target):
    box = target._reinterpret(gl.bfloat16, [1, 1, 64, 64], TOKEN_BOX)
    tma.async_copy_global_to_shared(source, token_box(start, tokens, column), barrier, box)


@gluon.jit
def fetch_head(source, token, left, head, barrier, target):
    for half in gl.static_range(2):
        fetch_tokens(source, token, left, head * SIZE + 64 * half, barrier, square(target, half))


@gluon.jit
def send_tokens(target, start, tokens, column, source):
    box = source._reinterpret(gl.bfloat16, [1, 1, 64, 64], TOKEN_BOX)
    tma.async_copy_shared_to_global(target, token_box(start, tokens, column), box)


@gluon.jit
def new_squares(COUNT: gl.constexpr):
    return gl.allocate_shared_memory(gl.bfloat16, [COUNT, 64, 64], TILE)


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def wait_for(barriers, EVENT: gl.constexpr, step):
    """An event's barriers serve the steps in turn. The round before the first step has passed."""
    COUNT: gl.constexpr = barriers[EVENT].shape[0]
    mbarrier.wait(barriers[EVENT].index((step + COUNT) % COUNT), (step + COUNT) // COUNT + 1 & 1)


@gluon.jit
def expecting(barriers, EVENT: gl.constexpr, step, BYTES: gl.constexpr):
    barrier = barriers[EVENT].index(step % barriers[EVENT].shape[0])
    mbarrier.expect(barrier, BYTES)
    return barrier


@gluon.jit
def arrive(barriers, EVENT: gl.constexpr, step):
    mbarrier.arrive(barriers[EVENT].index(step % barriers[EVENT].shape[0]))


@gluon.jit
def sync():
    """Waits for the partition's warps."""
    gl.thread_barrier()


@gluon.jit
def publish():
    """Shows what the partition stored to the tensor cores and the copy engine."""
    fence_async_shared()
    sync()


@gluon.jit
def narrow(x):
    """To bfloat16. Triton's own casts take one number at a time, which can cost several times as much."""
    return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.bfloat16, True, 2)


@gluon.jit
def widen(x):
    CODE: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    return gl.inline_asm_elementwise(CODE, "=r,=r,r", [x], gl.float32, True, 2)


@gluon.jit
def operand(x, LAYOUT: gl.constexpr):
    """Rounds `x` to be the left side of a product that has LAYOUT."""
    return gl.convert_layout(x if x.dtype == gl.bfloat16 else narrow(x), gl.DotOperandLayout(0, LAYOUT, 2), assert_trivial=True)


@gluon.jit
def start_product(left, right, LAYOUT: gl.constexpr):
    unused = gl.full([left.shape[0], right.shape[1]], 0, gl.float32, LAYOUT)
    return warpgroup_mma(left, right, unused, use_acc=False, is_async=True)


@gluon.jit
def add_product(left, right, total):
    return warpgroup_mma(left, right, total, is_async=True)


@gluon.jit
def finish(product):
    return warpgroup_mma_wait(0, deps=[product])


@gluon.jit
def opaque_zero():
    return gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def afresh(buffers):
    """The same buffers, at addresses that the compiler cannot hoist. It would hold each product's in registers."""
    zero = opaque_zero()
    return [x._reinterpret(x.dtype, [1, x.shape[0], x.shape[1]], x.layout).index(zero) for x in buffers]


@gluon.jit
def flipped(tile):
    return tile.permute((1, 0))


@gluon.jit
def factor_table(memory):
    return memory._reinterpret(gl.float32, memory.shape, VECTOR)


@gluon.jit
def by_row(table, ROW: gl.constexpr, LAYOUT: gl.constexpr):
    """A factor for each token, where tokens are the rows."""
    return table.index(ROW).load(gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def by_column(table, ROW: gl.constexpr, LAYOUT: gl.constexpr, FIRST: gl.constexpr = 0, COUNT: gl.constexpr = 64):
    return table.index(ROW).slice(FIRST, COUNT).load(gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def carry(table, LAYOUT: gl.constexpr):
    return by_column(table, tiles.CARRY, LAYOUT, 0, 1)


@gluon.jit
def indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return rows[:, None], columns[None, :]


@gluon.jit
def triangle(COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    """Two numbers whose difference is row - column, one for each thread and one for each register of an accumulator.

    A mask made of them holds one register, where plain indices hold eighteen.
    """
    rows, columns = indices(CHUNK, COLUMNS, LAYOUT)
    return (rows & ~8) - (columns & 6) + opaque_zero(), (columns & ~6) - (rows & 8)


@gluon.jit
def on_diagonal(row, column):
    """For the two numbers of `triangle`. The first test is made at compile time, and spares half the registers."""
    return (column & 8 == 0) & (row == column)


@gluon.jit
def state_pointers(base, index, row, V_FIRST: gl.constexpr):
    """64 values, from `row` on, of a state as V x K."""
    values, keys = indices(64, SIZE, WIDE)
    within = (row + values) * SIZE + keys if V_FIRST else row + values + keys * SIZE
    return base + index.to(gl.int64) * (SIZE * SIZE) + within


@gluon.jit
def load_state(ends, HALF: gl.constexpr, V_FIRST: gl.constexpr):
    """`ends` holds the first states, this program's index in them and whether there are any; then so for the last."""
    return gl.load(state_pointers(ends[0], ends[1], 64 * HALF, V_FIRST), ends[2], 0).to(gl.float32)


@gluon.jit
def store_state(ends, state, HALF: gl.constexpr, V_FIRST: gl.constexpr):
    gl.store(state_pointers(ends[3], ends[4], 64 * HALF + opaque_zero(), V_FIRST), state, ends[5])


@gluon.jit
def clear_unused(o, offsets, sequences, length, WIDTH: gl.constexpr):
    """Zeroes the output of the tokens outside every packed sequence."""
    first, end = read_offset(offsets, 0, length), read_offset(offsets, sequences, length)
    end, columns = gl.maximum(first, end), gl.arange(0, 128, LINE)
    for unused in range(gl.program_id(0), length - (end - first), gl.num_programs(0)):
        token = gl.where(unused < first, unused, unused + end - first).to(gl.int64)
        for column in range(0, WIDTH, 128):
            gl.store(o + token * WIDTH + column + columns, 0.0, column + columns < WIDTH)


@gluon.jit
def locate(offsets, sequences, length, segments, HEADS: gl.constexpr):
    """As `locate_segment`, with a first token of 32 bits, which the copy engine takes."""
    places = indices(64, 64, NARROW)
    _, head, sequence, segment, start, tokens, slot = locate_segment(
        offsets, sequences, length, segments, HEADS, 1, CHUNK, places
    )
    return head, sequence, segment, start.to(gl.int32), tokens, slot
