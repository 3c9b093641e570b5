"""Layouts, views of shared memory, and matmuls, for a group of four warps."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fla.kernels.common.triton_internals import reinterpret
from fla.kernels.recurrence.portable import tiles

CHUNK = gl.constexpr(64)
SIZE = gl.constexpr(128)  # K and V
TILE = gl.constexpr(gl.NVMMASharedLayout(128, 16))  # 64 columns of all rows, then the next 64
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
NARROW = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))  # of a matmul with 64 columns
WIDE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
BLOCK = gl.constexpr(16)  # a warp's rows
STRIP = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))  # 16 columns; no warp waits for another
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def square(tile, index):
    """The 64 x 64 part of a tile that one copy fills. They count down each column of squares in turn."""
    COUNT: gl.constexpr = tile.shape[0] * tile.shape[1] // (64 * 64)
    return reinterpret(tile, tile.dtype, [COUNT, 64, 64], TILE).index(index)


@gluon.jit
def new_squares(COUNT: gl.constexpr):
    return gl.allocate_shared_memory(gl.bfloat16, [COUNT, 64, 64], TILE)


@gluon.jit
def narrow(x):
    """To bfloat16. Triton's own casts take one number at a time, which can cost several times as much."""
    return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.bfloat16, True, 2)


@gluon.jit
def widen(x):
    CODE: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    return gl.inline_asm_elementwise(CODE, "=r,=r,r", [x], gl.float32, True, 2)


@gluon.jit
def narrow_fma(a, b, total):
    """a * b + total in bfloat16, two numbers at a time."""
    return gl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, total], gl.bfloat16, True, 2)


@gluon.jit
def multiply(a, b):
    """a * b, now. Fused into a later sum, a product would hold a register for each of its factors until then."""
    return gl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=r,r,r", [a, b], gl.float32, True, 1)


@gluon.jit
def operand(x, LAYOUT: gl.constexpr):
    """Rounds `x` to be the left side of a matmul that has LAYOUT."""
    rounded = x if x.dtype == gl.bfloat16 else narrow(x)
    return gl.convert_layout(rounded, gl.DotOperandLayout(0, LAYOUT, 2), assert_trivial=True)


@gluon.jit
def start_matmul(left, right, LAYOUT: gl.constexpr):
    unused = gl.full([left.shape[0], right.shape[1]], 0, gl.float32, LAYOUT)
    return warpgroup_mma(left, right, unused, use_acc=False, is_async=True)


@gluon.jit
def add_matmul(left, right, total):
    return warpgroup_mma(left, right, total, is_async=True)


@gluon.jit
def finish(matmul):
    return warpgroup_mma_wait(0, deps=[matmul])


@gluon.jit
def add_gram_blocks(strip, total):
    """Adds x x^T for each warp's 16 x 16 block x of `strip`. Both have the layout of a left operand."""
    CODE: gl.constexpr = """
        mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {$0, $1, $2, $3}, {$8, $9}, {$8}, {$0, $1, $2, $3};
        mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {$4, $5, $6, $7}, {$8, $9}, {$9}, {$4, $5, $6, $7};
        mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {$0, $1, $2, $3}, {$10, $11}, {$10}, {$0, $1, $2, $3};
        mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {$4, $5, $6, $7}, {$10, $11}, {$11}, {$4, $5, $6, $7};"""
    REGISTERS: gl.constexpr = "=&r,=&r,=&r,=&r,=&r,=&r,=&r,=&r,r,r,r,r,0,1,2,3,4,5,6,7"
    return gl.inline_asm_elementwise(CODE, REGISTERS, [strip, total], gl.float32, True, 8)


@gluon.jit
def halves(x):
    """The left and the right half of the columns. No data moves."""
    return gl.split(x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute(0, 2, 1))


@gluon.jit
def fold_products(a, b, total, WIDTH: gl.constexpr = 8):
    """Adds a * b to `total`, which may be None, WIDTH columns at a time.

    In Triton 3.9 a plain sum is a tree, which holds every term in a register and cannot fuse the multiplications.
    """
    if a.shape[1] > WIDTH:
        a_parts, b_parts = halves(a), halves(b)
        return fold_products(a_parts[1], b_parts[1], fold_products(a_parts[0], b_parts[0], total, WIDTH), WIDTH)
    elif total is None:
        return a * b
    else:
        return gl.fma(a, b, total)


@gluon.jit
def opaque_zero():
    """A zero that keeps whatever depends on it from being hoisted out of a loop, where it would hold registers."""
    return gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def afresh(buffers):
    """The same buffers, at addresses that are worked out anew."""
    zero = opaque_zero()
    return [offset_by(x, zero) for x in buffers]


@gluon.jit
def unshared(buffer, step, USE: gl.constexpr):
    """The same buffer, at an address that not even the assembler can match with that of another step or USE.

    It would otherwise keep one matmul's descriptors for the next, and run out of uniform registers.
    """
    zero = gl.inline_asm_elementwise("shr.u32 $0, $1, 31;", "=r,r", [step + USE], gl.int32, False, 1)
    return offset_by(buffer, zero)


@gluon.jit
def offset_by(buffer, zero):
    return reinterpret(buffer, buffer.dtype, [1, buffer.shape[0], buffer.shape[1]], buffer.layout).index(zero)


@gluon.jit
def flipped(tile):
    return tile.permute((1, 0))


@gluon.jit
def factor_table(memory):
    return reinterpret(memory, gl.float32, memory.shape, VECTOR)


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
def own_block():
    """The strip that holds each row's diagonal."""
    return indices(CHUNK, BLOCK, STRIP)[0] // BLOCK + opaque_zero()


@gluon.jit
def on_block_diagonal():
    """In a strip, the diagonal of each warp's block."""
    row, column = triangle(BLOCK, STRIP)
    return on_diagonal(row - own_block() * BLOCK, column)
