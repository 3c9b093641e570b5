"""Every use of a private or renamed Triton name. Each is probed, and the callers have a public way without it.

| Missing | Falls back to |
|---|---|
| A part of the launcher | Triton's own dispatch, which costs more host time |
| A Gluon name | The portable kernels |
"""

import inspect
import os
import pkgutil
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import triton
from torch import Tensor

from fla.kernels.common.replay import BoundLaunch, Place

# The releases on which the Hopper kernels and the direct launch have passed the GPU tests.
CHECKED_RELEASES = ("3.6", "3.7", "3.8", "3.9")
RELEASE = ".".join(triton.__version__.split(".")[:2])

# Takes the number of programs, the run-time arguments, and a list of the same with addresses for tensors.
Relaunch = Callable[[int, tuple[Any, ...], list[Any]], None]


def probe(*paths: str) -> Any:
    """The first of `paths`, each "module:attribute", that this release has, or None."""
    for path in paths:
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            continue
    return None


_GLUON = "triton.experimental.gluon.language"
_TMA = f"{_GLUON}.nvidia.hopper.tma"
_SHARED = f"{_GLUON}:shared_memory_descriptor"

# Gluon's functions that were renamed or are private, newest name first. Kernels call methods as plain functions.
thread_barrier = probe(f"{_GLUON}:barrier", f"{_GLUON}:thread_barrier")
reinterpret = probe(f"{_SHARED}.reinterpret", f"{_SHARED}._reinterpret")
keep_alive = probe(f"{_SHARED}._keep_alive")
tma_load = probe(f"{_TMA}:async_load", f"{_TMA}:async_copy_global_to_shared")
tma_store = probe(f"{_TMA}:async_store", f"{_TMA}:async_copy_shared_to_global")


def is_trusted() -> bool:
    """Whether to go below Triton's stable interface at all. FLA_PORTABLE=1 turns that off."""
    return RELEASE in CHECKED_RELEASES and os.environ.get("FLA_PORTABLE") != "1"


def has_gluon() -> bool:
    """Gluon's interface, and its code for asynchronous matmuls, change between releases."""
    return is_trusted() and None not in (thread_barrier, reinterpret, keep_alive, tma_load, tma_store)


@cache
def warn_if_degraded() -> None:
    """Warns, once, where the release costs speed that the user has not chosen to give up."""
    if has_gluon() or os.environ.get("FLA_PORTABLE") == "1":
        return
    cause = "lacks parts of Gluon" if is_trusted() else "has not been checked with this release of fla"
    warnings.warn(
        f"Triton {triton.__version__} {cause}, so fla uses its portable kernels. Results are as accurate, but on a "
        "Hopper GPU the delta rule takes up to twice as long, and on any GPU a launch may take more host time. "
        f"Upgrade fla, or install a torch that brings Triton {CHECKED_RELEASES[0]} to {CHECKED_RELEASES[-1]}. "
        "FLA_PORTABLE=1 accepts this without a warning.",
        RuntimeWarning,
        stacklevel=2,
    )


def relauncher(kernel: Any, compiled: Any, device: int, given: int, constants: dict[str, Any]) -> Relaunch | None:
    """A cheap way to launch `compiled` again, or None. `given` counts the arguments that were passed by position."""
    if not is_trusted():
        return None
    try:
        if any(parameter.is_constexpr for parameter in kernel.params[:given]):
            raise TypeError(f"{kernel.__name__} was given a compile-time argument by position")
        rest = [constants.get(parameter.name, parameter.default) for parameter in kernel.params[given:]]
        return _direct_launch(compiled, device, rest)
    except (AttributeError, KeyError):  # a name has gone
        return None


def _direct_launch(compiled: Any, device: int, rest: list[Any]) -> Relaunch:
    """Calls the launcher's C function, unless the kernel needs scratch memory or a profiler is listening."""

    def public(programs: int, args: tuple[Any, ...], values: list[Any]) -> None:
        compiled[programs, 1, 1](*args, *rest)

    launcher = compiled.run
    if type(launcher).__name__ != "CudaLauncher" or launcher.global_scratch_size or launcher.profile_scratch_size:
        return public
    if getattr(launcher, "gsan_enabled", False):  # Triton's sanitizer adds arguments
        return public
    return _DirectLaunch(compiled, device, rest, public)


class _DirectLaunch:
    """A `Relaunch`, and a `Launcher` for replays."""

    def __init__(self, compiled: Any, device: int, rest: list[Any], public: Relaunch) -> None:
        driver = triton.runtime.driver.active
        self.device, self.rest, self.public = device, rest, public
        self.hooks, self.current_stream = triton.knobs.runtime, driver.get_current_stream
        self.encode = driver.utils.fill_tma_descriptor if RELEASE == "3.6" else driver.utils.fill_tma_descriptor_tiled
        self.boxes = _descriptor_boxes(compiled)
        self.call = _c_call(compiled, bool(self.boxes))
        self.is_profiled()  # so that a missing name shows now, while there is a fallback

    def is_profiled(self) -> bool:
        before, after = self.hooks.launch_enter_hook, self.hooks.launch_exit_hook
        return bool(getattr(before, "calls", before) or getattr(after, "calls", after))

    def __call__(self, programs: int, args: tuple[Any, ...], values: list[Any]) -> None:
        if self.is_profiled():
            return self.public(programs, args, values)
        for place, box in self.boxes:
            x = values[place]
            encoded = self.encode(x.base.data_ptr(), *box, x.shape, x.strides, int(x.padding == "nan"))
            values[place : place + 1] = encoded, *x.shape, *x.strides
        self.call(programs, self.current_stream(self.device), values + self.rest)

    def bind(self, programs: int, args: tuple[Any, ...], locate: Callable[[Tensor], Place]) -> BoundLaunch:
        """This launch as a function of the addresses from which `locate` counts."""
        boxes, pointers, descriptors = dict(self.boxes), [], []
        fixed: list[Any] = []
        for place, x in enumerate((*args, *self.rest)):
            if place in boxes:
                fields = (*boxes[place], x.shape, x.strides, int(x.padding == "nan"))
                descriptors.append((len(fixed), *locate(x.base), fields))
                fixed += None, *x.shape, *x.strides
            elif isinstance(x, Tensor):
                pointers.append((len(fixed), *locate(x)))
                fixed.append(None)
            else:
                fixed.append(x)
        call, encode, current_stream, device = self.call, self.encode, self.current_stream, self.device

        def launch(addresses: list[int]) -> None:
            values = fixed.copy()
            for place, index, offset in pointers:
                values[place] = addresses[index] + offset
            for place, index, offset, fields in descriptors:
                values[place] = encode(addresses[index] + offset, *fields)
            call(programs, current_stream(device), values)

        return launch


def _c_call(compiled: Any, has_descriptors: bool) -> Callable[[int, int, list[Any]], None]:
    """The C launcher as a function of the programs, the stream and the kernel's arguments."""
    launcher = compiled.run
    head = compiled.function, launcher.launch_cooperative_grid, launcher.launch_pdl
    metadata, no_scratch = (compiled.packed_metadata, None, None, None), (None, None)
    # Triton wraps it in a closure that encodes the descriptors, at several times our cost.
    c_launch = inspect.getclosurevars(launcher.launch).nonlocals["launcher"] if has_descriptors else launcher.launch
    if RELEASE == "3.6":
        flat = (*head, *no_scratch, *metadata)
        return lambda programs, stream, arguments: c_launch(programs, 1, 1, stream, *flat, *arguments)
    fixed = (*head, *metadata, *no_scratch, launcher.arg_annotations, launcher.kernel_signature)
    return lambda programs, stream, arguments: c_launch(programs, 1, 1, stream, *fixed, arguments)


def _descriptor_boxes(compiled: Any) -> list[tuple[int, tuple[Any, ...]]]:
    """Each TMA descriptor's place among the arguments, last first, and the part of its encoding that is compiled in."""
    kinds = compiled.src.signature.values()
    places = [place for place, kind in enumerate(kinds) if isinstance(kind, str) and kind.startswith("tensordesc")]
    if not places:
        return []
    dtypes = probe("triton.backends.nvidia.driver:TMA_DTYPE_DEVICE_TO_HOST") or {}
    layouts = compiled.metadata.tensordesc_meta
    boxes = [(x["swizzle"], x["elem_size"], dtypes[x["elem_type"]], x["block_size"]) for x in layouts]
    return list(zip(places, boxes, strict=True))[::-1]
