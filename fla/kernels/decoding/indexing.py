"""Device functions that find a program's part of a joined launch."""

import triton
import triton.language as tl


@triton.jit
def pick(values, index):
    """`values[index]`, of a tuple of numbers or pointers, for an index that is known only at run time."""
    value = values[0]
    for other in tl.static_range(1, len(values)):
        value = tl.where(index == other, values[other], value)
    return value


@triton.jit
def find_part(program, FIRST_PROGRAMS: tl.constexpr):
    """The part of a joined launch that `program` works on, and its rank among that part's programs."""
    part = program * 0
    for later in tl.static_range(1, len(FIRST_PROGRAMS)):
        part += (program >= FIRST_PROGRAMS[later]).to(tl.int32)
    return part, program - pick(FIRST_PROGRAMS, part)
