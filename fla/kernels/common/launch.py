"""The one way that kernels are launched."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from fla._compat.torch_internals import current_cuda_device

# Takes the number of programs, the run-time arguments, and a list of the same with addresses for tensors.
Relaunch = Callable[[int, tuple[Any, ...], list[Any]], None]


class _Launched(threading.local):
    """Triton's own dispatch costs more host time than a small kernel runs for, so repeated launches go round it."""

    def __init__(self) -> None:
        self.kernels: dict[tuple[Any, ...], Relaunch] = {}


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
        else:
            traits.append(type(value))  # a descriptor's dtype and box must follow from its place among the arguments
        values.append(value)
    if known := _launched.kernels.get(key := tuple(traits)):
        return known(programs, args, values)
    if device >= 0:
        torch.cuda.set_device(device)  # a new thread has no context yet, and encoding a descriptor needs one
    if (compiled := kernel[(programs,)](*args, **constants)) is not None and not torch.version.hip:
        if any(parameter.is_constexpr for parameter in kernel.params[: len(args)]):
            raise TypeError(f"{kernel.__name__} was given a compile-time argument by position")
        rest = [constants.get(p.name, p.default) for p in kernel.params[len(args) :]]
        _launched.kernels[key] = _relauncher(compiled, device, rest)


def _relauncher(compiled: Any, device: int, rest: list[Any]) -> Relaunch:
    """Enters Triton as low as is known to be right for its release. `rest` are the compile-time arguments."""

    def public(programs: int, args: tuple[Any, ...], values: list[Any]) -> None:
        compiled[programs, 1, 1](*args, *rest)

    run = getattr(compiled, "run", None)
    if type(run).__name__ != "CudaLauncher" or not triton.__version__.startswith(("3.6.", "3.8.")):
        return public
    run, head, descriptors = _entry(compiled)
    hooks, driver = triton.knobs.runtime, triton.runtime.driver.active
    stream, utils = driver.get_current_stream, driver.utils

    def direct(programs: int, args: tuple[Any, ...], values: list[Any]) -> None:
        before, after = hooks.launch_enter_hook, hooks.launch_exit_hook
        if getattr(before, "calls", before) or getattr(after, "calls", after):  # a profiler is listening
            return public(programs, args, values)
        for place, box in descriptors:
            x = values[place]
            encoded = utils.fill_tma_descriptor(x.base.data_ptr(), *box, x.shape, x.strides, int(x.padding == "nan"))
            values[place : place + 1] = encoded, *x.shape, *x.strides
        run(programs, 1, 1, stream(device), *head, *values, *rest)

    return direct


def _entry(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...], list[tuple[int, Any]]]:
    """What to call, its arguments between the stream and the kernel's, and the descriptors to expand, last first."""
    run, metadata = compiled.run, (compiled.packed_metadata, None, None, None)
    if not triton.__version__.startswith("3.6.") or run.global_scratch_size or run.profile_scratch_size:
        return run, (compiled.function, *metadata), []
    head = (compiled.function, run.launch_cooperative_grid, run.launch_pdl, None, None, *metadata)
    wrapped = inspect.getclosurevars(run.launch).nonlocals if inspect.isfunction(run.launch) else {}
    layouts = wrapped.get("tensordesc_meta")
    if not layouts or any(layout is None or layout["fp4_padded"] for layout in layouts):
        return run.launch, head, []
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST as DTYPES

    boxes = [(x["swizzle"], x["elem_size"], DTYPES[x["elem_type"]], x["block_size"]) for x in layouts]
    return wrapped["launcher"], head, list(zip(sorted(wrapped["tensordesc_indices"]), boxes, strict=True))[::-1]


# Triton's own versions of these two cost microseconds of host time a call.
def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest one that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()
