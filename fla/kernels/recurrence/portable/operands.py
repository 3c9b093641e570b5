"""The workspaces' tiles, which are operands of matmuls.

In float16 each tile is counted in a unit of its own, a power of two, since a state or a gradient may lie far outside
that dtype's range. The units of a matrix follow it in memory, as one more column. In other dtypes the unit is 1.
"""

import triton
import triton.language as tl

from fla.kernels.recurrence.portable.tiles import load_rows, store_rows, to_half

UNIT_ROWS = tl.constexpr(16)  # share a unit; no tile has fewer


@triton.jit
def as_operand(x, workspace, BY_ROW: tl.constexpr = False):
    """`x` in the dtype of `workspace`, and its unit. One for each row is quicker to find, but cannot be stored."""
    if workspace.dtype.element_ty == tl.float16:
        return to_half(x, BY_ROW)
    else:
        return x.to(workspace.dtype.element_ty), 1.0


@triton.jit
def past_units(workspace, index, ROWS: tl.constexpr):
    """Skips the units of the matrices before `index`."""
    if workspace.dtype.element_ty == tl.float16:
        workspace += index * ROWS
    return workspace


@triton.jit
def unit_pointer(workspace, index, row, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    column = workspace + index * (ROWS * (COLUMNS + 1)) + ROWS * COLUMNS
    return column.to(tl.pointer_type(tl.float32)) + row // UNIT_ROWS


@triton.jit
def load_unit(workspace, index, row, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    if workspace.dtype.element_ty == tl.float16:
        return tl.load(unit_pointer(workspace, index, row, ROWS, COLUMNS))
    else:
        return 1.0


@triton.jit
def load_operand(
    workspace, index, row, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    return load_rows(past_units(workspace, index, ROWS), index, row, ROWS, COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS)


@triton.jit
def load_square(workspace, index, CHUNK: tl.constexpr):
    return load_operand(workspace, index, 0, CHUNK, CHUNK, CHUNK, CHUNK)


@triton.jit
def square_units(workspace, cell, CHUNK: tl.constexpr):
    """Of a cell's two pair matrices."""
    return load_unit(workspace, 2 * cell, 0, CHUNK, CHUNK), load_unit(workspace, 2 * cell + 1, 0, CHUNK, CHUNK)


@triton.jit
def store_operand(workspace, index, x, row, ROWS: tl.constexpr):
    """Stores whole rows of a matrix, and returns them as `as_operand` does."""
    tile, unit = as_operand(x, workspace)
    store_rows(past_units(workspace, index, ROWS), index, tile, row, ROWS, x.shape[1])
    if workspace.dtype.element_ty == tl.float16:
        tl.store(unit_pointer(workspace, index, row, ROWS, x.shape[1]) + tl.arange(0, x.shape[0] // UNIT_ROWS), unit)
    return tile, unit
