"""Every private name of PyTorch that the library uses.

Each is probed once, at import. Where a release lacks one, the function that needs it takes a public route or gives the
cautious answer: results stay right, and only speed is lost.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

PROBED: dict[str, bool] = {}  # each private name, and whether this release has it


def _find(owner: object, path: str) -> Any:
    try:
        found = operator.attrgetter(path)(owner)
    except AttributeError:
        found = None
    PROBED[path] = found is not None
    return found


def _has(owner: object, *paths: str) -> bool:
    found = [_find(owner, path) for path in paths]
    return all(value is not None for value in found)


# The dispatcher

_count_dispatch_modes = _find(torch, "_C._len_torch_dispatch_stack")
_transforms_active = _find(torch, "_C._are_functorch_transforms_active")
_keys_below_autograd = _find(torch, "_C._after_autograd_keyset")
_dispatch_key = _find(torch, "_C.DispatchKey")
_disable_dynamo = _find(torch, "_disable_dynamo")
_dispatch_mode = _find(torch, "utils._python_dispatch.TorchDispatchMode")
_HAS_DUAL_LEVEL = _has(forward_ad, "_current_level")

CAN_WATCH_OPERATORS = _dispatch_mode is not None
DispatchMode: Any = _dispatch_mode or nullcontext  # a base class; without `CAN_WATCH_OPERATORS` it sees nothing


def is_traced() -> bool:
    """Whether a dispatch mode, a `torch.func` transform, forward-mode AD or `torch.jit.trace` may be following ops."""
    if _count_dispatch_modes is None or _transforms_active is None or not _HAS_DUAL_LEVEL:
        return True
    return _count_dispatch_modes() > 0 or _transforms_active() or forward_ad._current_level >= 0 or _is_jit_tracing()


_is_jit_tracing = _find(torch, "_C._is_tracing") or torch.jit.is_tracing


def is_copy_operator(overload: Any) -> bool:
    """Whether this ATen operator can copy between devices. Matched by name, so a missing one is no error."""
    return overload.overloadpacket.__name__ in ("_to_copy", "to", "type_as", "copy_")


def in_func_transform() -> bool:
    """Whether a `torch.func` transform may be active."""
    return _transforms_active is None or _transforms_active()


def in_forward_ad() -> bool:
    """Whether tensors may carry forward-mode tangents."""
    return not _HAS_DUAL_LEVEL or forward_ad._current_level >= 0


def backend_only_test(backend: str) -> Callable[[Any], bool]:
    """Returns a test of a dispatch key set: is "CPU" or "CUDA" all that is left to run below autograd?"""
    if _keys_below_autograd is None or _dispatch_key is None or _disable_dynamo is None:
        return lambda keys: False
    below, plain = _keys_below_autograd, getattr(_dispatch_key, backend)
    return lambda keys: (keys & below).highestPriorityTypeId() == plain


def hide_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable` without its slow import of the compiler. Only for use behind `backend_only_test`."""
    return function if _disable_dynamo is None else _disable_dynamo(function)


def constant_when_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result` without its import of the compiler. If unread, `function` is traced."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


# Tensors and devices

_assert_async = _find(torch, "_assert_async")
_is_functional_tensor = _find(torch, "_is_functional_tensor")
_is_legacy_batched = _find(torch, "_C._functorch.is_legacy_batchedtensor")
_tree_map_only = _find(torch, "utils._pytree.tree_map_only")
_empty_on_cuda = _find(torch, "_C._dynamo.guards._empty_strided_cuda")
_count_storage_users = _find(torch, "_C._storage_Use_Count")
_HAS_STORAGE_HANDLE = _has(torch, "UntypedStorage._cdata")
_CAN_RELEASE_SAVED = _has(torch, "_C._FunctionBase.maybe_clear_saved_tensors")
_HAS_VERSION = _has(Tensor, "_version")

# The public function checks that CUDA is initialised, which costs more than the answer.
current_cuda_device: Callable[[], int] = _find(torch, "_C._cuda_getDevice") or torch.cuda.current_device

_foreach_copy = _find(torch, "_foreach_copy_")
# SDPA's kernel for the CPU, or None. Unlike the public function, it also returns the log of each softmax's denominator.
cpu_attention_with_log_sums: Any = _find(torch, "_scaled_dot_product_flash_attention_for_cpu")


def fast_allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """`torch.empty_strided` of a shape, strides and a dtype, without the dispatcher. `device` must be current."""
    if device.type == "cuda" and _empty_on_cuda is not None:
        return _empty_on_cuda
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies each source to its target. On a GPU, contiguous tensors of one dtype share their launches."""
    by_dtype: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if _foreach_copy is not None and source.is_contiguous() and source.dtype == target.dtype:
            by_dtype.setdefault(source.dtype, []).append((target, source))
        else:
            target.copy_(source)
    for pairs in by_dtype.values():
        _foreach_copy(*zip(*pairs, strict=True))


def release_saved_tensors(ctx: Any) -> None:
    """In a backward pass, lets go of `ctx.saved_tensors` now, unless the graph is retained."""
    if _CAN_RELEASE_SAVED:
        ctx.maybe_clear_saved_tensors()


def owns_memory_alone(x: Tensor) -> bool:
    """Whether it is known that no other tensor shares the memory of `x`."""
    if _count_storage_users is None or not _HAS_STORAGE_HANDLE:
        return False
    storage = x.untyped_storage()
    return _count_storage_users(storage._cdata) == 2  # `x` and `storage`


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fails unless the scalar `condition` holds, without making the host wait for a GPU."""
    is_transformed = _transforms_active is not None and _transforms_active()  # `vmap` takes only the last route
    if _assert_async is not None and not is_transformed:
        _assert_async(condition, message)
    elif torch.compiler.is_compiling():
        assert condition, "an input is out of range"  # the compiler moves this into the graph
    elif condition.is_cpu and type(condition) is Tensor and not is_transformed:
        if not condition:
            raise RuntimeError(message)
    else:
        condition.view(1).gather(0, (~condition).long().view(1))  # index 1 is out of bounds


def is_functionalized(x: Tensor) -> bool:
    """Whether `x` is a tensor of `torch.func.functionalize`, which raises if it meets an autograd function."""
    return _is_functional_tensor is not None and _is_functional_tensor(x)


def is_batched_gradient(x: Tensor) -> bool:
    """Whether `x` may be a batch of gradients, as from `is_grads_batched` or `jacobian(vectorize=True)`."""
    return _is_legacy_batched is None or _is_legacy_batched(x)


def tensor_version(x: Tensor) -> int | None:
    """The number of in-place writes to `x`, or None if they are not counted, as for an inference tensor."""
    return x._version if _HAS_VERSION and not x.is_inference() else None


def map_instances(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to each instance of `kind` in nested tuples, lists and dicts."""
    if _tree_map_only is not None:
        return _tree_map_only(kind, function, tree)
    if type(tree) is dict:
        return {key: map_instances(kind, function, item) for key, item in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)(map_instances(kind, function, item) for item in tree)
    return function(tree) if isinstance(tree, kind) else tree


# Process groups, which a custom op can only take by name

_resolve_process_group = _find(torch, "distributed.distributed_c10d._resolve_process_group")
_named_groups: dict[str, Any] = {}


def name_process_group(group: Any) -> str:
    if _resolve_process_group is None:
        _named_groups[group.group_name] = group
    return group.group_name


def process_group_named(name: str) -> Any:
    """The reverse of `name_process_group`."""
    return _named_groups[name] if _resolve_process_group is None else _resolve_process_group(name)


# Modules

_module, _globals = nn.Module(), nn.modules.module
_HAS_HOOKS = _has(_module, "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_HAS_GLOBAL_HOOKS = _has(
    _globals,
    "_global_forward_hooks",
    "_global_forward_pre_hooks",
    "_global_backward_hooks",
    "_global_backward_pre_hooks",
)
_HAS_REGISTRIES = _has(_module, "_parameters", "_buffers", "_modules")
_HAS_APPLY = _has(_module, "_apply")


def has_forward_hooks(module: nn.Module, is_harmless: Callable[[Any], bool] | None = None) -> bool:
    """Whether a hook, the module's own or a global one, may run around its `forward`.

    `is_harmless` picks hooks on the module's output that do not count.
    """
    if not (_HAS_HOOKS and _HAS_GLOBAL_HOOKS) or module._forward_pre_hooks:
        return True
    if module._forward_hooks and (is_harmless is None or not all(map(is_harmless, module._forward_hooks.values()))):
        return True
    return bool(_globals._global_forward_hooks or _globals._global_forward_pre_hooks)


def has_backward_hooks(module: nn.Module) -> bool:
    """Whether a hook, the module's own or a global one, may run in its backward pass."""
    if not (_HAS_HOOKS and _HAS_GLOBAL_HOOKS) or module._backward_hooks or module._backward_pre_hooks:
        return True
    return bool(_globals._global_backward_hooks or _globals._global_backward_pre_hooks)


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` was called. Missing that changes no result."""
    return getattr(module, "_compiled_call_impl", None) is not None


def unwrap_compiled(module: nn.Module) -> nn.Module:
    """The module inside a `torch.compile` wrapper, or else `module` itself."""
    return getattr(module, "_orig_mod", module)


def own_parameters(module: nn.Module) -> Mapping[str, Tensor | None]:
    """`named_parameters(recurse=False)` at a small part of its cost. Entries may be None."""
    if _HAS_REGISTRIES:
        return module._parameters
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def own_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    """`named_buffers(recurse=False)` at a small part of its cost. Entries may be None."""
    return module._buffers if _HAS_REGISTRIES else dict(module.named_buffers(recurse=False, remove_duplicate=False))


def own_children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """`named_children()` at a small part of its cost. Entries may be None."""
    return module._modules if _HAS_REGISTRIES else dict(module.named_children())


@contextmanager
def parameter_shown_as(module: nn.Module, name: str, tensor: Tensor) -> Iterator[None]:
    """Makes `module.<name>` return `tensor`, which need not be a `Parameter`."""
    slots: dict[str, Any] = module._parameters if _HAS_REGISTRIES else vars(module)
    before = slots.get(name)
    slots[name] = tensor
    try:
        yield
    finally:
        if before is None:
            del slots[name]
        else:
            slots[name] = before


def convert_own_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Replaces each parameter and buffer of `module`, but not of its children, as `Module.to` would."""
    if _HAS_APPLY:
        module._apply(convert, recurse=False)
        return
    with torch.no_grad():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(convert(parameter), parameter.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, convert(buffer))
