"""The one way that kernels are launched."""

from typing import Any

import torch
from torch import Tensor

# Triton's own dispatch costs more host time than a small kernel runs for, so repeated launches go round it.
_compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Runs `kernel` on the device of its first argument. The grid has one axis, as the others end at 65535.

    Compile-time arguments must be passed by name.
    """
    if programs == 0:
        return
    index = args[0].device.index
    if args[0].is_cuda and index != torch.cuda.current_device():
        with torch.cuda.device(index):
            return launch(kernel, programs, *args, **constants)
    key = (id(kernel), index, *constants.items(), *map(_specialisation, args))
    if known := _compiled.get(key):
        known[0][programs, 1, 1](*args, *known[1])
    elif (compiled := kernel[(programs,)](*args, **constants)) is not None and not torch.version.hip:
        if any(parameter.is_constexpr for parameter in kernel.params[: len(args)]):
            raise TypeError(f"{kernel.__name__} was given a compile-time argument by position")
        _compiled[key] = compiled, [constants.get(p.name, p.default) for p in kernel.params[len(args) :]]


def _specialisation(value: Any) -> Any:
    """All that Triton compiles into a kernel of a run-time argument, on NVIDIA. On AMD it also reads storage sizes."""
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if type(value) is int:
        return value == 1, value % 16 == 0, -(2**31) <= value < 2**31
    return type(value)  # a descriptor's dtype and box must follow from its place among the arguments


# Triton's own versions of these two cost microseconds of host time a call.
def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest one that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()
