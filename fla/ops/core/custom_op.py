"""Kernels as `torch.library` custom ops, without the dispatcher's cost where nothing is tracing."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from importlib import import_module
from typing import Any, get_args, get_origin

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from fla._compat.torch_internals import (
    backend_only_test,
    hide_from_dynamo,
    in_forward_ad,
    in_func_transform,
    is_functionalized,
    is_traced,
)
from fla.kernels.common.replay import replayed
from fla.ops.core.transforms import loop_over_batch, refuse_forward_mode, transformable_function
from fla.utils.hardware import is_on_host, uses_kernels
from fla.utils.tree import tensors_in

_AUTOGRAD_KERNELS = torch.library.Library("fla", "IMPL")
_is_inlined = ContextVar("is_inlined", default=False)


@contextmanager
def inlined_ops() -> Iterator[None]:
    """For calls without gradients: a dispatch mode sees the operators inside each `Op`, and not the op itself."""
    token = _is_inlined.set(True)
    try:
        yield
    finally:
        _is_inlined.reset(token)


def nonempty_on_kernels(x: Tensor) -> bool:
    return uses_kernels(x) and x.numel() > 0


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def may_be_differentiated(*tensors: Tensor | None) -> bool:
    """`needs_gradient`, or a case that it cannot see: `vmap` hides `requires_grad`, and tangents do not set it."""
    return needs_gradient(*tensors) or in_func_transform() or may_carry_tangents()


def may_carry_tangents() -> bool:
    return not torch.compiler.is_compiling() and in_forward_ad()


def infers_on_host(x: Tensor) -> bool:
    """Whether PyTorch computes on `x` at once, on a CPU, with no gradient or trace that follows its ops."""
    return is_on_host(x) and not (torch.is_grad_enabled() or is_traced() or uses_kernels(x))


def or_zeros(gradient: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if gradient is None else gradient


def present(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    """The tensors that can have a gradient."""
    return [t for t in tensors if t is not None and t.is_floating_point()]


def fill_present(pattern: Iterable[Any], values: Iterable[Tensor]) -> list[Any]:
    """The reverse of `present`."""
    remaining = iter(values)
    return [None if t is None or not t.is_floating_point() else next(remaining) for t in pattern]


def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """A `save` for `register_autograd`: the leading tensors go to `saved_tensors`, and the rest to `ctx.settings`."""
    count = sum(x is None or isinstance(x, Tensor) for x in inputs)
    ctx.set_materialize_grads(True)
    ctx.save_for_backward(*inputs[:count])
    ctx.settings = inputs[count:]


def gradients_inside_op(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], output_gradients: Sequence[Tensor | None]
) -> list[Tensor]:
    """Runs `function(*inputs)` again under autograd, for a backward op that has no formula of its own."""
    # An op's body runs with autograd switched off. Leaving inference mode switches it on again.
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        pairs = zip(function(*leaves), output_gradients, strict=True)
        roots = [(y, dy) for y, dy in pairs if dy is not None and y.requires_grad]
        if not roots:  # no tokens
            return [x.new_zeros(x.shape) for x in inputs]
        gradients = torch.autograd.grad([y for y, _ in roots], leaves, [dy for _, dy in roots], materialize_grads=True)
    return [dx.detach().clone(memory_format=torch.contiguous_format) for dx in gradients]


def _wrap_autograd_kernel(op: Any, compute: Callable[..., Any], backend: str) -> None:
    """Adds two things to the kernel that `custom_op` registers.

    It refuses tangents, which that kernel would drop in silence. And compiled graphs call `op` without gradients: where
    only the back end is left to run, `compute` is called directly.
    """
    usual = torch.library.get_kernel(op, f"Autograd{backend}")
    only_backend_is_left, compute = backend_only_test(backend), hide_from_dynamo(compute)

    def kernel(keys: Any, *inputs: Any) -> Any:
        if in_forward_ad() and any(unpack_dual(x).tangent is not None for x in tensors_in(inputs)):
            refuse_forward_mode(op.name())
        if not torch.is_grad_enabled() and only_backend_is_left(keys):
            return compute(*inputs)
        return usual.call_boxed(keys, *inputs)

    _AUTOGRAD_KERNELS.impl(op, kernel, f"Autograd{backend}", with_keyset=True)


def _argument_types(schema: str) -> list[str]:
    """For "(Tensor(a!) x, Tensor? y, int n=1) -> Tensor": "Tensor(a!)", "Tensor?" and "int"."""
    return [argument.split()[0] for argument in schema[1 : schema.index(") ->")].split(", ")]


class Op:
    """The op `fla::<name>`. An output of `run` that is not wanted is None; through the dispatcher it is empty."""

    def __init__(
        self, name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], mutates: tuple[str, ...] = ()
    ) -> None:
        self.name, self.run = name, run
        self.function: type[torch.autograd.Function] | None = None  # for eager calls with gradients
        self.transformable: type[torch.autograd.Function] | None = None  # the same under `torch.func`

        def dispatched(compute: Callable[..., Any]) -> Callable[..., Any]:
            def call(*inputs: Any) -> Any:
                outputs = compute(*inputs)
                if type(outputs) is not tuple:
                    return outputs
                return tuple([inputs[self.required].new_empty(0) if output is None else output for output in outputs])

            return call

        self.op = torch.library.custom_op(f"fla::{name}", dispatched(run), mutates_args=mutates, schema=schema)
        self.op.register_fake(dispatched(fake))
        for backend in ("CPU", "CUDA"):
            _wrap_autograd_kernel(getattr(torch.ops.fla, name).default, dispatched(run), backend)
        kinds = _argument_types(schema)
        self.lists = [index for index, kind in enumerate(kinds) if kind == "Tensor[]"]
        self.tensors = [index for index, kind in enumerate(kinds) if kind.startswith("Tensor") and "[]" not in kind]
        self.mutated = [index for index, kind in enumerate(kinds) if "!" in kind]
        self.required = next(index for index in self.tensors if "?" not in kinds[index])
        if not (self.mutated or self.lists):
            self.op.register_vmap(partial(loop_over_batch, self.op))

    def register_autograd(self, backward: Callable[..., Any], save: Callable[..., None]) -> None:
        """As `torch.library.register_autograd`, except that the gradient of an unused output is None."""

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.set_materialize_grads(False)
            save(ctx, inputs, output)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = self.run(*inputs)
            setup_context(ctx, inputs, output)
            return output

        def needed_gradients(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
            needs, gradients = ctx.needs_input_grad, backward(ctx, *output_gradients)  # it may leave out the last ones
            found = [g if needed else None for needed, g in zip(needs, gradients, strict=False)]
            return *found, *[None] * (len(needs) - len(found))

        self.op.register_autograd(needed_gradients, setup_context=setup_context)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(needed_gradients)}
        self.function = type(self.name.title().replace("_", ""), (torch.autograd.Function,), methods)
        self.transformable = transformable_function(f"fla::{self.name}", self.op, setup_context, needed_gradients)

    def _call_traced(self, *inputs: Any) -> Any:
        if _is_inlined.get():
            return self.run(*inputs)
        is_transformed = self.transformable is not None and (in_func_transform() or in_forward_ad())
        if is_transformed and not is_functionalized(inputs[self.required]):
            return self.transformable.apply(*inputs)  # type: ignore[union-attr]
        return self.op(*inputs)

    def __call__(self, *inputs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.op(*inputs)
        if is_traced():
            return self._call_traced(*inputs)
        tracked = False
        values = [inputs[index] for index in self.tensors]
        for index in self.lists:
            values += inputs[index]
        for value in values:
            if value is not None:
                if type(value) is not Tensor and type(value) is not nn.Parameter:
                    return self.op(*inputs)
                tracked = tracked or value.requires_grad
        if tracked and torch.is_grad_enabled():
            # With no backward of its own, the op refuses to be differentiated, where `run` would give silent zeros.
            return self.op(*inputs) if self.function is None else self.function.apply(*inputs)
        for index in self.mutated:
            torch.autograd.graph.increment_version(inputs[index])
        return self.run(*inputs)


class KernelOp(Op):
    """An op made of `allocate` and a launcher, "module:function" under `fla.kernels`, imported at the first call.

    `allocate(*inputs)` returns the empty outputs, so it is also the op's fake and gives the schema. The launcher takes
    the inputs, then the outputs. With `replay`, the two are `replayed`, and must meet its conditions.
    """

    def __init__(
        self,
        name: str,
        launcher: str,
        allocate: Callable[..., Any],
        mutates: tuple[str, ...] = (),
        replay: bool = False,
    ) -> None:
        file, function = launcher.split(":")
        load_launcher = cache(lambda: getattr(import_module(f"fla.kernels.{file}"), function))

        def run(*inputs: Any) -> Any:
            outputs = allocate(*inputs)
            load_launcher()(*inputs, *(outputs if type(outputs) is tuple else (outputs,)))
            return outputs

        signature = inspect.signature(allocate)
        returns = signature.return_annotation
        if get_origin(returns) is not list:
            count = len(get_args(returns))
            returns = tuple.__class_getitem__((Tensor,) * count) if count else Tensor
        run.__signature__ = signature.replace(return_annotation=returns)  # type: ignore[attr-defined]
        schema = torch.library.infer_schema(run, mutates_args=mutates)
        super().__init__(name, schema, replayed(run) if replay else run, allocate, mutates)
