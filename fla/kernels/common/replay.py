"""Repeats a function's allocations and launches without running its Python, which takes longer than short kernels do.

A CUDA graph would do the same only for fixed addresses. A recording is given new ones in each call, so results are
ordinary tensors and nothing is copied.
"""

import threading
from collections.abc import Callable
from functools import wraps
from itertools import starmap
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fla._compat.torch_internals import current_cuda_device, fast_allocator
from fla.utils.lru import LRUCache

CALLS_BEFORE_RECORDING = 8  # a recording costs about as much as this many replays save
MOST_RECORDINGS = 1024

# What a function may ask of PyTorch and still be replayed, by name. `__get__` reads an attribute, such as `shape`.
_ALLOCATIONS = {"empty", "empty_like", "new_empty"}
_QUERIES = {"__len__", "data_ptr", "dim", "element_size", "get_device", "is_contiguous", "is_floating_point", "numel"}
_QUERIES |= {"promote_types", "size", "stride"}
_VIEWS = {"__get__", "__getitem__", "contiguous", "flatten", "float", "narrow", "reshape", "split", "split_with_sizes"}
_VIEWS |= {"squeeze", "to", "unbind", "unflatten", "view"}

Place = tuple[int, int]  # an index into a call's list of addresses, and an offset in bytes
BoundLaunch = Callable[[list[int]], None]  # takes that list


class Launcher(Protocol):
    """A compiled kernel whose launch can be repeated on other addresses."""

    def is_profiled(self) -> bool: ...

    def bind(self, programs: int, args: tuple[Any, ...], locate: Callable[[Tensor], Place]) -> BoundLaunch: ...


class _NotReplayable(Exception):
    pass


class _Watcher(TorchFunctionMode):
    """Follows each tensor of one call to the argument or allocation that it is a view of, which is its root."""

    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()
        self.roots = list(arguments)
        self.root_of = {x: index for index, x in enumerate(arguments)}  # tensors hash by identity
        self.launches: list[tuple[Any, int, tuple[Any, ...]]] = []
        self.did_other_work = False

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.__name__
        if name in _ALLOCATIONS:
            self.root_of[result] = len(self.roots)
            self.roots.append(result)
        elif name in _VIEWS:
            for part in result if type(result) is tuple else (result,):
                if isinstance(part, Tensor):
                    self._note_view(part, args[0])
        elif name not in _QUERIES:
            self.did_other_work = True
        return result

    def _note_view(self, part: Tensor, whole: Tensor) -> None:
        if part.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr():  # it had to be copied
            self.did_other_work = True
        elif whole in self.root_of:
            self.root_of[part] = self.root_of[whole]


class _Recording:
    """A call's addresses are 0, then those of its arguments, then those of its allocations."""

    def __init__(self, watcher: _Watcher, given: int, result: Any, device: torch.device) -> None:
        self.allocate, allocations = fast_allocator(device), watcher.roots[given:]
        self.layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in allocations]
        self.container = None if isinstance(result, Tensor) else type(result)
        if watcher.did_other_work or self.container not in (None, tuple, list):
            raise _NotReplayable
        results = [result] if self.container is None else result
        index_of = {x: index for index, x in enumerate(allocations)}
        if any(x.device != device for x in allocations) or not all(x is None or x in index_of for x in results):
            raise _NotReplayable
        self.results = [None if x is None else index_of[x] for x in results]

        def locate(x: Tensor) -> Place:
            # A tensor from elsewhere, such as a cached table, may be another one in the next call.
            if x.device != device or x not in watcher.root_of:
                raise _NotReplayable
            index = watcher.root_of[x]
            return (1 + index, x.data_ptr() - watcher.roots[index].data_ptr()) if x.numel() else (0, x.data_ptr())

        launchers = [launcher for launcher, _, _ in watcher.launches]
        if not launchers or not all(hasattr(launcher, "bind") for launcher in launchers):
            raise _NotReplayable
        if any(isinstance(value, tuple) for _, _, args in watcher.launches for value in args):  # it may hide tensors
            raise _NotReplayable
        self.launcher: Launcher = launchers[0]
        self.launches = [launcher.bind(programs, args, locate) for launcher, programs, args in watcher.launches]

    def replay(self, addresses: list[int]) -> Any:
        tensors = list(starmap(self.allocate, self.layouts))
        addresses += map(Tensor.data_ptr, tensors)
        for launch in self.launches:
            launch(addresses)
        results = [None if index is None else tensors[index] for index in self.results]
        return results[0] if self.container is None else self.container(results)


class _Memory(threading.local):
    """Each thread has its own, as a thread's first launch has to set up its context."""

    generation = 0  # of all threads: a part of every signature

    def __init__(self) -> None:
        # For each signature: the calls so far, then its recording, or False if it cannot have one.
        self.signatures: LRUCache[_Recording | int] = LRUCache(MOST_RECORDINGS)
        self.watcher: _Watcher | None = None


_memory = _Memory()


def note_launch(launcher: object, programs: int, args: tuple[Any, ...]) -> None:
    """Tells a recording in progress of a launch. Unless `launcher` is a `Launcher`, that rules out a replay."""
    if _memory.watcher is not None:
        _memory.watcher.launches.append((launcher, programs, args))


def forget_recordings() -> None:
    """Needed after changing what a replayed function reads beside its arguments, such as a tile rule."""
    _Memory.generation += 1


def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Replays `function` once it has been called often with one signature.

    The signature is each tensor's shape, strides, dtype, device and alignment, and the value of every other argument.
    The launches must follow from that alone. The first argument is a tensor, and the result is a new tensor, or a tuple
    or list of new tensors and Nones. A replay holds all the temporaries at once.

    A call that does anything but allocate, take views and `launch` on those tensors is never replayed.
    """

    @wraps(function)
    def call(*args: Any) -> Any:
        device = args[0].get_device()
        if _memory.watcher is not None or (device >= 0 and device != current_cuda_device()):
            return function(*args)
        traits: list[Any] = [function, _Memory.generation]
        addresses = [0]
        for x in _flatten(args) if list in map(type, args) else args:
            if x is not None and isinstance(x, Tensor):
                addresses.append(address := x.data_ptr())
                x = x.shape, x.stride(), x.dtype, x.get_device(), address % 16
            traits.append(x)
        signatures = _memory.signatures
        known = signatures.get(signature := tuple(traits))
        if isinstance(known, _Recording):
            return function(*args) if known.launcher.is_profiled() else known.replay(addresses)
        if known is False:
            return function(*args)
        if (known or 0) < CALLS_BEFORE_RECORDING:
            signatures.put(signature, (known or 0) + 1)
            return function(*args)
        result, recording = _record(function, args)
        signatures.put(signature, recording)
        return result

    return call


def _flatten(args: tuple[Any, ...]) -> list[Any]:
    """Each list gives way to its length and its items."""
    flat: list[Any] = []
    for x in args:
        flat += (len(x), *x) if type(x) is list else (x,)
    return flat


def _detached(x: Any) -> Any:
    if type(x) is list:
        return list(map(_detached, x))
    return x.detach() if isinstance(x, Tensor) else x


def _record(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, _Recording | bool]:
    # Each argument becomes an object of its own, as a tensor that is passed twice now need not be later.
    args = tuple(map(_detached, args))
    tensors = [x for x in _flatten(args) if isinstance(x, Tensor)]
    _memory.watcher = watcher = _Watcher(tensors)
    try:
        with watcher:
            result = function(*args)
    finally:
        _memory.watcher = None
    try:
        return result, _Recording(watcher, len(tensors), result, args[0].device)
    except _NotReplayable:
        return result, False
