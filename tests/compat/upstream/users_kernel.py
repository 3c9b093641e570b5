"""A kernel as a user of upstream FLA writes it."""

import triton
import triton.language as tl
from fla.ops.utils.op import exp, exp2, log, log2

from fla.ops.utils import softplus


@triton.jit
def apply_each(source, results):
    place = tl.arange(0, 8)
    x = tl.load(source + place)
    tl.store(results + place, exp(x))
    tl.store(results + 8 + place, exp2(x))
    tl.store(results + 16 + place, log(tl.abs(x) + 1))
    tl.store(results + 24 + place, log2(tl.abs(x) + 1))
    tl.store(results + 32 + place, softplus(x))
