"""Runs Gluon kernels on the CPU, which Triton's interpreter cannot.

A kernel's Python runs on torch tensors, with layouts ignored and a thread for each partition. What is asynchronous
happens as late as the GPU may do it, and its target holds NaN until then. So a missing wait gives a wrong result,
and a wrong phase a deadlock, which raises. Races between the warps of one partition go unseen.
"""

import itertools
import math
import threading
from types import FunctionType, SimpleNamespace
from unittest import mock

import torch
import triton.language as tl

own = threading.local()


class Pointer:
    def __init__(self, memory, offset=0):
        self.memory, self.offset = memory, torch.as_tensor(offset).long()

    def __add__(self, more):
        return Pointer(self.memory, self.offset + more)

    def masked(self, mask):
        offset, mask = torch.broadcast_tensors(self.offset, torch.as_tensor(True if mask is None else mask))
        assert (offset[mask] >= 0).all()
        return offset[mask], mask


def load(pointer, mask=None, other=0, cache_modifier=None):
    offset, mask = pointer.masked(mask)
    return pointer.memory.new_full(mask.shape, other).masked_scatter(mask, pointer.memory[offset])


def store(pointer, value, mask=None):
    offset, mask = pointer.masked(mask)
    pointer.memory[offset] = torch.as_tensor(value).to(pointer.memory.dtype).expand(mask.shape)[mask]


class Shared:
    """A view of shared memory, as the place of each element."""

    def __init__(self, memory, places, layout):
        self.memory, self.places, self.layout = memory, places, layout
        self.shape, self.dtype = places.shape, memory.dtype

    def index(self, index):
        assert index >= 0
        return Shared(self.memory, self.places[int(index)], self.layout)

    def slice(self, start, length, dim=0):
        return Shared(self.memory, self.places.narrow(dim, start, length), self.layout)

    def permute(self, order):
        return Shared(self.memory, self.places.permute(*order), None)

    def reinterpret(self, dtype, shape, layout):
        assert dtype.itemsize == self.dtype.itemsize and math.prod(shape) == self.places.numel()
        return Shared(self.memory.view(dtype), self.places.min() + arrangement(dtype, shape, layout), layout)

    def load(self, layout=None):
        return self.memory[self.places]

    def store(self, value):
        assert value.dtype == self.dtype and value.shape == self.shape
        self.memory[self.places] = value


def arrangement(dtype, shape, layout):
    places = torch.arange(math.prod(shape))
    if dtype.itemsize == 2:  # as many columns as are swizzled together, of all rows, and then the next
        width = layout.swizzle_byte_width // 2
        places = places.view(*shape[:-2], shape[-1] // width, shape[-2], width).transpose(-2, -3)
    return places.reshape(shape)


def allocate(dtype, shape, layout, value=None):
    memory = torch.full([math.prod(shape)], torch.nan if dtype.is_floating_point else 0, dtype=dtype)
    view = Shared(memory, arrangement(dtype, shape, layout), layout)
    if value is not None:
        view.store(value)
    return view


class Program:
    """Its partitions take turns: one runs until it has to wait."""

    def __init__(self, index, count):
        self.index, self.count, self.barriers, self.errors = index, count, {}, []
        self.turn, self.running, self.stuck = threading.Condition(), 1, set()

    def barrier(self, view):
        return self.barriers.setdefault((id(view.memory), int(view.places)), SimpleNamespace(view=view))

    def init(self, view, count):
        vars(self.barrier(view)).update(count=count, missing=count, phase=0, bytes=0, copies=[])

    def arrive(self, view):
        barrier = self.barrier(view)
        barrier.missing -= 1
        assert barrier.missing >= 0
        self.settle(barrier)

    def expect(self, view, size, wanted=True):
        if not wanted:
            return
        self.barrier(view).bytes += size
        self.arrive(view)

    def settle(self, barrier):
        if barrier.missing == 0 and barrier.bytes == 0:
            barrier.missing, barrier.phase = barrier.count, 1 - barrier.phase
            self.wake()

    def wake(self):
        self.stuck.clear()
        self.turn.notify_all()

    def wait(self, view, phase):
        barrier = self.barrier(view)
        while barrier.phase == phase:
            self.stuck.add(threading.get_ident())
            assert len(self.stuck) < self.running and not self.errors, "deadlock"
            self.turn.wait()
        while barrier.copies:
            barrier.copies.pop()()

    def fetch(self, descriptor, corner, view, target, wanted=True):
        if not wanted:
            return
        barrier, pointers = self.barrier(view), box(descriptor, corner)
        assert list(target.shape) == descriptor.block_shape
        target.memory[target.places] = torch.nan
        barrier.copies.append(lambda: target.store(load(*pointers)))
        barrier.bytes -= target.places.numel() * target.dtype.itemsize
        self.settle(barrier)

    def run(self, function, arguments):
        own.program, own.sends, own.products = self, [], []
        with self.turn:
            try:
                function(*arguments)
                assert not own.sends and not own.products, "work was left running"
            except Exception as error:
                self.errors.append(error)
            self.running -= 1
            self.wake()

    def specialize(self, partitions, warps, registers):
        self.running = len(partitions)
        threads = [threading.Thread(target=self.run, args=partition) for partition in partitions]
        for thread in threads:
            thread.start()
        self.turn.wait_for(lambda: self.running == 0)


def box(descriptor, corner):
    offset, mask = 0, True
    for first, count, size, stride in zip(corner, descriptor.block_shape, descriptor.shape, descriptor.strides):  # noqa: B905
        index = torch.arange(count) + int(first)
        offset = torch.as_tensor(offset)[..., None] + index * stride
        mask = torch.as_tensor(mask)[..., None] & (index >= 0) & (index < size)
    base = descriptor.base.detach()  # it may be some columns of a matrix
    extent = 1 + sum((size - 1) * stride for size, stride in zip(base.shape, base.stride(), strict=True))
    return Pointer(base.as_strided([extent if base.numel() else 0], [1]), offset), mask


def send(descriptor, corner, source):
    pointer, mask = box(descriptor, corner)
    own.sends.append(lambda: store(pointer, source.load(), mask))


def drain(queue, keep):
    while len(queue) > keep:
        queue.pop(0)()


def product(left, right, total, use_acc=True, is_async=False):
    result = SimpleNamespace(value=None)

    def operands():
        return [(x.load() if isinstance(x, Shared) else x).float() for x in (left, right)]

    def finish(early=operands()):  # noqa: B008
        assert all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(early, operands(), strict=True))
        result.value = early[0] @ early[1] + (getattr(total, "value", total) if use_acc else 0)

    own.products.append(finish)
    return result


def wait_for_products(keep, deps):
    drain(own.products, keep)
    results = [result if result.value is None else result.value for result in deps]  # those kept are still running
    return results[0] if len(deps) == 1 else tuple(results)


def inline(code, constraints, arguments, dtype, pure, pack):
    """The kernels use assembly only for casts, multiplications, Gram matrices and opaque zeros."""
    if "mma.sync" in code:
        blocks = arguments[0].float().reshape(-1, 16, 16)
        return arguments[1] + (blocks @ blocks.mT).flatten(0, 1)
    if code.startswith("mul"):
        return arguments[0] * arguments[1]
    if code.startswith("fma"):
        return (arguments[0].float() * arguments[1] + arguments[2]).to(dtype)
    return arguments[0].to(dtype) if dtype.is_floating_point else 0


def tensors(function):
    return lambda *arguments: function(*map(torch.as_tensor, arguments))


def program_method(name):
    return lambda *arguments: getattr(own.program, name)(*arguments)


def nothing(*arguments, **keywords):
    return None


LANGUAGE = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "int32", "int64", "zeros_like")},
    **{name: tensors(getattr(torch, name)) for name in ("abs", "exp", "exp2", "log", "rsqrt", "sigmoid", "where")},
    **dict.fromkeys(("BlockedLayout", "DotOperandLayout", "NVMMADistributedLayout", "SliceLayout"), nothing),
    allocate_shared_memory=allocate,
    arange=lambda start, end, layout=None: torch.arange(start, end, dtype=torch.int32),
    associative_scan=lambda x, axis, combine: torch.stack(list(itertools.accumulate(x, combine))),
    cdiv=lambda a, b: (a + b - 1) // b,
    convert_layout=lambda x, layout, assert_trivial=False: x,
    fma=lambda a, b, c: a * b + c,
    full=lambda shape, value, dtype, layout: torch.full(list(shape), value, dtype=dtype),
    inline_asm_elementwise=inline,
    join=lambda a, b: torch.stack([a, b], -1),
    load=load,
    max=lambda x, axis: x.amax(axis),
    maximum=tensors(torch.maximum),
    minimum=tensors(torch.minimum),
    num_programs=lambda axis: own.program.count,
    program_id=lambda axis: torch.tensor(own.program.index, dtype=torch.int32),
    split=lambda x: x.unbind(-1),
    static_range=range,
    store=store,
    sum=lambda x, axis: x.sum(axis, dtype=x.dtype),
    warp_specialize=program_method("specialize"),
    zeros=lambda shape, dtype, layout: torch.zeros(shape, dtype=dtype),
)
NAMES = {
    "gl": LANGUAGE,
    "tl": LANGUAGE,
    "range": lambda *limits: map(torch.tensor, range(*map(int, limits))),
    "mbarrier": SimpleNamespace(
        MBarrierLayout=nothing,
        invalidate=nothing,
        **{name: program_method(name) for name in ("init", "arrive", "expect", "wait")},
    ),
    "tma": SimpleNamespace(store_wait=lambda keep: drain(own.sends, keep)),
    "tma_load": program_method("fetch"),
    "tma_store": send,
    "reinterpret": Shared.reinterpret,
    "prefetch": lambda starts, sizes: load(starts + (sizes // starts.memory.itemsize - 1), sizes > 0),  # in bounds
    "keep_alive": nothing,
    "thread_barrier": nothing,
    "fence_async_shared": nothing,
    "mma_v2": lambda a, b, total: total + a.float() @ b.float(),
    "warpgroup_mma": product,
    "warpgroup_mma_wait": wait_for_products,
}


class Names(dict):
    """A module's globals, as a kernel's Python needs them."""

    def __init__(self, given):
        super().__init__(NAMES)
        self.given = given

    def __missing__(self, name):
        return self.setdefault(name, emulated(self.given[name]))

    def __getattr__(self, name):
        return self[name]


def emulated(value):
    if isinstance(value, tl.constexpr):
        return value.value
    if hasattr(value, "fn"):
        defaults = value.fn.__defaults__ and tuple(map(emulated, value.fn.__defaults__))
        return FunctionType(value.fn.__code__, Names(value.fn.__globals__), argdefs=defaults)
    return Names(vars(value)) if isinstance(value, type(tl)) else value


# A kernel's `x += y` makes a new x.
@mock.patch.multiple(torch.Tensor, __iadd__=torch.Tensor.add, __isub__=torch.Tensor.sub, __imul__=torch.Tensor.mul)
def launch(kernel, programs, *arguments, maxnreg=None, num_warps=4, **constants):
    def given(x):
        if torch.is_tensor(x):
            return Pointer(x.detach().view(-1))
        return torch.tensor(x) if type(x) in (int, float) else x

    function, arguments = emulated(kernel), list(map(given, arguments))
    for index in range(programs):
        program = Program(index, programs)
        program.run(lambda: function(*arguments, **constants), ())
        if program.errors:
            raise program.errors[0]
