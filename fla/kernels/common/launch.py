"""The one way that kernels are launched."""

import threading
from typing import Any

import torch
from torch import Tensor

from fla._compat.torch_internals import current_cuda_device
from fla.kernels.common import triton_internals
from fla.kernels.common.replay import note_launch


class _Launched(threading.local):
    """Triton's own dispatch costs more host time than a small kernel runs for, so repeated launches go round it."""

    def __init__(self) -> None:
        self.kernels: dict[tuple[Any, ...], triton_internals.Relaunch | None] = {}


_launched = _Launched()


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Runs `kernel` on the device of its first argument. The grid has one axis, as the others end at 65535.

    Compile-time arguments must be passed by name.
    """
    if programs == 0:
        return
    device = args[0].get_device()
    if device >= 0 and device != current_cuda_device():
        with torch.cuda.device(device):
            return launch(kernel, programs, *args, **constants)
    # All that Triton compiles into a kernel, on NVIDIA. On AMD it also reads storage sizes.
    traits, values = [id(kernel), device, *constants, *constants.values()], []
    for value in args:
        if value is None:
            traits.append(None)
        elif type(value) is int:
            traits.append((value == 1, value % 16 == 0, -(2**31) <= value < 2**31))
        elif isinstance(value, Tensor):
            address = value.data_ptr()
            traits.append((value.dtype,) if address % 16 else value.dtype)
            if value.get_device() == device:  # Triton checks that it can reach any other
                value = address
        elif type(value) is tuple:  # of tensors
            traits.append(tuple((x.dtype, x.data_ptr() % 16 == 0) for x in value))
        else:
            traits.append(type(value))  # a descriptor's dtype and box must follow from its place among the arguments
        values.append(value)
    known = _launched.kernels.get(key := tuple(traits))
    note_launch(known, programs, args)
    if known:
        return known(programs, args, values)
    if device >= 0:
        torch.cuda.set_device(device)  # a new thread has no context yet, and encoding a descriptor needs one
    triton_internals.warn_if_degraded()
    # Fused multiply-add is asked for, as Triton 3.10 no longer uses it by default.
    compiled = kernel[(programs,)](*args, **constants, enable_fp_fusion=True)
    if compiled is not None and not torch.version.hip:
        _launched.kernels[key] = triton_internals.relauncher(kernel, compiled, device, len(args), constants)


# Triton's own versions of these two cost microseconds of host time a call.
def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest one that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()
