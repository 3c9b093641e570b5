"""Programmatic dependent launch, by which a kernel starts while those before it still run.

Until `wait_for_inputs`, a kernel may read only what no kernel of the step writes before it: weights, slots, and its own
layer's state. It writes nothing until then. Every program waits, so a kernel never ends before those ahead of it.
"""

import os
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import cuda

from fla.kernels.common.launch import launch
from fla.utils import hardware


def overlaps(x: Tensor) -> bool:
    """Whether kernels on the device of `x` can start early. That needs Hopper or later, and not the interpreter."""
    return hardware.gpu(x.device).arch >= 90 and os.environ.get("TRITON_INTERPRET") != "1"


def launch_chained(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """`launch`, for a kernel that takes `CHAINED` and follows the rules above."""
    if overlaps(args[0]):
        launch(kernel, programs, *args, **constants, CHAINED=True, launch_pdl=True)
    else:
        launch(kernel, programs, *args, **constants, CHAINED=False)


@triton.jit
def start_next(CHAINED: tl.constexpr):
    """Lets the next kernel start."""
    if CHAINED:
        cuda.gdc_launch_dependents()


@triton.jit
def wait_for_inputs(CHAINED: tl.constexpr):
    """Lets the next kernel start, and waits until the previous one has finished."""
    start_next(CHAINED)
    if CHAINED:
        cuda.gdc_wait()


@triton.jit
def prefetch(starts, sizes):
    """Asks for `sizes` bytes from each of `starts` to be brought into the L2 cache. Both are multiples of 16."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r", [starts, sizes], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
