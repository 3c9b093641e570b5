"""The matmuls on either side of a gated activation, with the activation as their epilogue. Hopper, in bfloat16.

One warp fetches the operands into a ring of stages. Two groups of four warps take tiles in turn, so the epilogue of one
runs beside the matmuls of the other, and its memory traffic costs little time.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from fla.kernels.common.launch import ceil_div, launch
from fla.kernels.common.triton_internals import tma_load, tma_store
from fla.kernels.nn.activations import activate
from fla.kernels.recurrence.hopper.tiles import (
    NARROW,
    TILE,
    WIDE,
    add_matmul,
    flipped,
    halves,
    narrow,
    new_squares,
    square,
    widen,
)
from fla.kernels.recurrence.hopper.tma import (
    SQUARE_BYTES,
    Descriptor,
    arrive,
    expecting,
    new_barriers,
    publish,
    retire,
    sync,
    wait_for,
)
from fla.utils import hardware

ROWS = gl.constexpr(128)  # of a tile, whose accumulators have 128 columns
BAND = gl.constexpr(8)  # tiles in a column that run together, and so share their weights in the L2 cache
FILLED, FREE, TURN, INPUTS = (gl.constexpr(event) for event in range(4))  # each group has its own INPUTS
FORWARD_STAGES, BACKWARD_STAGES = 5, 4  # as many as fit beside the epilogue's buffers


@gluon.jit
def count_turns(sizes, COLUMNS: gl.constexpr):
    rows, width, _ = sizes
    return gl.cdiv(gl.cdiv(rows, ROWS) * gl.cdiv(width, COLUMNS) - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def locate_turn(turn, sizes, COLUMNS: gl.constexpr):
    """The first row and column of this program's tile."""
    rows, width, _ = sizes
    tile, band_tiles = gl.program_id(0) + turn * gl.num_programs(0), BAND * gl.cdiv(width, COLUMNS)
    top, place = tile // band_tiles * BAND, tile % band_tiles
    height = gl.minimum(gl.cdiv(rows, ROWS) - top, BAND)
    return (top + place % height) * ROWS, place // height * COLUMNS


@gluon.jit
def feed(x, weights, sizes, ring, barriers, FORWARD: gl.constexpr):
    """Forward, a stage holds 64 rows of each of two weights. Backward, it holds 128 columns of one."""
    COLUMNS: gl.constexpr = 64 if FORWARD else 128
    STAGES: gl.constexpr = ring[0].shape[0]
    steps = gl.cdiv(sizes[2], 64)
    for turn in range(count_turns(sizes, COLUMNS)):
        row, column = locate_turn(turn, sizes, COLUMNS)
        for index in range(steps):
            step, inner = turn * steps + index, index * 64
            wait_for(barriers, FREE, step - STAGES)
            filled = expecting(barriers, FILLED, step, 4 * SQUARE_BYTES)
            left, right = ring[0].index(step % STAGES), ring[1].index(step % STAGES)
            for half in gl.static_range(2):
                tma_load(x, [row + 64 * half, inner], filled, square(left, half))
                if FORWARD:
                    tma_load(weights[half], [column, inner], filled, square(right, half))
                else:
                    tma_load(weights[0], [inner, column + 64 * half], filled, square(right, half))


@gluon.jit
def multiply(turn, sizes, ring, barriers, FORWARD: gl.constexpr):
    """The upper and the lower 64 rows of a tile."""
    STAGES: gl.constexpr = ring[0].shape[0]
    steps = gl.cdiv(sizes[2], 64)
    first, end = turn * steps, (turn + 1) * steps
    upper, lower = gl.full([64, 128], 0, gl.float32, WIDE), gl.full([64, 128], 0, gl.float32, WIDE)
    wait_for(barriers, TURN, turn - 1)
    for step in range(first, end):
        left, right = ring[0].index(step % STAGES), ring[1].index(step % STAGES)
        weights = flipped(right) if FORWARD else right
        wait_for(barriers, FILLED, step)
        running = add_matmul(square(left, 0), weights, upper), add_matmul(square(left, 1), weights, lower)
        upper, lower = warpgroup_mma_wait(2, deps=[running[0], running[1]])  # only the step before has ended
        sync()
        if step > first:
            arrive(barriers, FREE, step - 1)
    arrive(barriers, TURN, turn)
    upper, lower = warpgroup_mma_wait(0, deps=[upper, lower])
    sync()
    arrive(barriers, FREE, end - 1)
    return upper, lower


@gluon.jit
def rounded_halves(x):
    """In bfloat16, as a matmul of its own would leave them."""
    left, right = halves(x)
    return gl.convert_layout(narrow(left), NARROW), gl.convert_layout(narrow(right), NARROW)


@gluon.jit
def send(targets, row, column, buffers, FIRST: gl.constexpr):
    publish()
    for index in gl.static_range(3):
        if targets[index] is not None:
            tma_store(targets[index], [row, column], buffers.index(FIRST + index))


@gluon.jit
def forward_group(outputs, sizes, ring, buffers, barriers, GROUP: gl.constexpr, KIND: gl.constexpr):
    for turn in range(GROUP, count_turns(sizes, 64), 2):
        totals = multiply(turn, sizes, ring, barriers, True)
        row, column = locate_turn(turn, sizes, 64)
        for half in gl.static_range(2):
            gate, up = rounded_halves(totals[half])
            product = narrow(activate(widen(gate), KIND)[0] * widen(up))
            tma.store_wait(0)
            sync()
            buffers.index(0).store(gate)
            buffers.index(1).store(up)
            buffers.index(2).store(product)
            send(outputs, row + 64 * half, column, buffers, 0)
    tma.store_wait(0)


@gluon.jit
def fetch_inputs(inputs, row, column, buffers, barriers, GROUP: gl.constexpr, step, SIDE: gl.constexpr):
    """A square of the gate and of the up projection, which their gradients then overwrite."""
    tma.store_wait(0)
    sync()
    arrived = expecting(barriers, INPUTS + GROUP, step + SIDE, 2 * SQUARE_BYTES)
    for index in gl.static_range(2):
        tma_load(inputs[index], [row, column + 64 * SIDE], arrived, buffers.index(3 * SIDE + index))


@gluon.jit
def backward_group(inputs, outputs, sizes, ring, buffers, barriers, GROUP: gl.constexpr, KIND: gl.constexpr):
    for turn in range(GROUP, count_turns(sizes, 128), 2):
        row, column = locate_turn(turn, sizes, 128)
        step = turn // 2 * 4
        for side in gl.static_range(2):
            fetch_inputs(inputs, row, column, buffers, barriers, GROUP, step, side)
        totals = multiply(turn, sizes, ring, barriers, False)
        gradients = rounded_halves(totals[0]), rounded_halves(totals[1])
        for half in gl.static_range(2):
            for side in gl.static_range(2):
                wait_for(barriers, INPUTS + GROUP, step + 2 * half + side)
                opening, slope = activate(widen(buffers.index(3 * side).load(NARROW)), KIND)
                up, gradient = widen(buffers.index(3 * side + 1).load(NARROW)), widen(gradients[half][side])
                buffers.index(3 * side).store(narrow(gradient * up * slope))
                buffers.index(3 * side + 1).store(narrow(gradient * opening))
                if outputs[2] is not None:
                    buffers.index(3 * side + 2).store(narrow(opening * up))
                send(outputs, row + 64 * half, column + 64 * side, buffers, 3 * side)
                if half == 0:
                    fetch_inputs(inputs, row + 64, column, buffers, barriers, GROUP, step + 2, side)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["rows", "width", "depth"])
def gated_matmul_forward(
    anchor, x, gate_weight, up_weight, gate, up, product, rows, width, depth, KIND: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """`anchor` only tells `launch` the device."""
    ring = (
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, ROWS, 64], TILE),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, 128, 64], TILE),
    )
    buffers = new_squares(3), new_squares(3)
    barriers = new_barriers(STAGES, 1), new_barriers(STAGES, 1), new_barriers(2, 1)
    publish()
    sizes, outputs = (rows, width, depth), (gate, up, product)
    gl.warp_specialize(
        [
            (forward_group, (outputs, sizes, ring, buffers[0], barriers, 0, KIND)),
            (forward_group, (outputs, sizes, ring, buffers[1], barriers, 1, KIND)),
            (feed, (x, (gate_weight, up_weight), sizes, ring, barriers, True)),
        ],
        [4, 1],
        [232, 40],
    )
    for event in gl.static_range(TURN + 1):
        retire(barriers[event])


@gluon.jit(do_not_specialize=["rows", "width", "depth"])
def gated_matmul_backward(
    anchor, dy, weight, gate, up, d_gate, d_up, product, rows, width, depth, KIND: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    ring = (
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, ROWS, 64], TILE),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, 64, 128], TILE),
    )
    buffers = new_squares(6), new_squares(6)
    barriers = (
        new_barriers(STAGES, 1), new_barriers(STAGES, 1), new_barriers(2, 1), new_barriers(2, 1), new_barriers(2, 1),
    )  # fmt: skip
    publish()
    sizes, inputs, outputs = (rows, width, depth), (gate, up), (d_gate, d_up, product)
    gl.warp_specialize(
        [
            (backward_group, (inputs, outputs, sizes, ring, buffers[0], barriers, 0, KIND)),
            (backward_group, (inputs, outputs, sizes, ring, buffers[1], barriers, 1, KIND)),
            (feed, (dy, (weight,), sizes, ring, barriers, False)),
        ],
        [4, 1],
        [232, 40],
    )
    for event in gl.static_range(INPUTS + 2):
        retire(barriers[event])


def _matrix(x: Tensor) -> Tensor:
    """`x` as dense rows that are aligned to 16 bytes."""
    is_usable = x.is_contiguous() and x.data_ptr() % 16 == 0
    return (x if is_usable else x.clone(memory_format=torch.contiguous_format)).view(-1, x.shape[-1])


def _squares(x: Tensor | None) -> Descriptor | None:
    """The GPU reads zeros past the edges of the matrix `x`, and writes nothing there."""
    return None if x is None else Descriptor(x, list(x.shape), [x.stride(0), 1], [64, 64], TILE.value)


def _programs(gate: Tensor, columns: int) -> int:
    return min(ceil_div(gate.shape[0], ROWS.value) * ceil_div(gate.shape[1], columns), hardware.gpu(gate.device).sms)


def forward(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, kind: str, gate: Tensor, up: Tensor, product: Tensor
) -> None:
    """gate = x gate_weight^T, up = x up_weight^T, and product = f(gate) up."""
    x, gate_weight, up_weight, gate, up, product = map(_matrix, (x, gate_weight, up_weight, gate, up, product))
    launch(
        gated_matmul_forward, _programs(gate, 64), gate, *map(_squares, (x, gate_weight, up_weight, gate, up, product)),
        *gate.shape, x.shape[1], KIND=kind, STAGES=FORWARD_STAGES,
    )  # fmt: skip


def backward(
    x: Tensor, dy: Tensor, weight: Tensor, gate: Tensor, up: Tensor, kind: str, again: bool, joined: Tensor,
    product: Tensor | None,
) -> None:  # fmt: skip
    """The gradients of y = (f(gate) up) weight^T by `gate` and by `up`, side by side, and the product again."""
    dy, weight, gate, up = map(_matrix, (dy, weight, gate, up))
    d_gate, d_up = joined.split(gate.shape[1], 1)
    launch(
        gated_matmul_backward, _programs(gate, 128), gate,
        *map(_squares, (dy, weight, gate, up, d_gate, d_up, product)), *gate.shape, dy.shape[1], KIND=kind,
        STAGES=BACKWARD_STAGES,
    )  # fmt: skip
