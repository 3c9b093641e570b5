"""Detects changes to a model, which make captured graphs and cached states stale."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fla._compat.torch_internals import own_buffers, own_children, own_parameters, tensor_version
from fla.decoding import choice
from fla.runtime.checksum import checksum
from fla.runtime.cuda_graph import GraphCache, StepResult
from fla.utils.modules import is_unmodified, only_asks_for_gradients

# Modules from elsewhere may do work in Python that a replay would skip.
_KNOWN_PACKAGES = ("fla.", "torch.nn.", "peft.tuners.", "peft.utils.")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_PLAIN = frozenset((bool, int, float, str, type(None), torch.dtype))


class ModelClasses(NamedTuple):
    """A model family's base classes.

    Attributes:
        replayable: A replay misses nothing that their subclasses do, unless these set `replayable = False`.
        containers: Their attributes are bookkeeping, which changes no result.
    """

    replayable: tuple[type, ...] = ()
    containers: tuple[type, ...] = ()


class Fingerprint(NamedTuple):
    """Everything that a captured step has frozen. Equal fingerprints mean that the step is still right.

    A graph reads weights at their addresses, so their values are no part of it. Replaced tensors and modules, and
    settings such as the active adapter and its scale, are.
    """

    facts: list[Any]
    replayable: bool  # whether a step may be captured at all


def fingerprint(model: nn.Module, device: torch.device, classes: ModelClasses, is_called: bool = False) -> Fingerprint:
    """Walks the whole model, under the current autocast and inference mode.

    If the model itself `is_called` around each replay, its own hooks and wrappers run, and only its modules' count.
    """
    matmul, config = torch.backends.cuda.matmul, getattr(model, "config", None)
    facts: list[Any] = [
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        getattr(matmul, "fp32_precision", None) or matmul.allow_tf32,
        choice.is_enabled(),
        _summary(getattr(config, "__dict__", config)),
    ]
    replayable = True
    pending: list[nn.Module | None] = [model]
    while pending:
        module = pending.pop()
        if module is None:
            continue
        children, attributes = own_children(module), vars(module)
        pending += children.values()
        facts += [type(module), module.training, *children]
        for x in (*own_parameters(module).values(), *own_buffers(module).values()):
            replayable = replayable and (x is None or ((_is_plain_tensor(x) or _is_torchao(x)) and x.device == device))
            facts.append(_summary(x))
        if not isinstance(module, classes.containers):
            for name, value in attributes.items():
                if name not in _MODULE_INTERNALS:
                    facts += name, value if type(value) in _PLAIN else _summary(value)
        if not (
            (is_called and module is model) or is_unmodified(module, only_asks_for_gradients)
        ):  # its hooks are among the internals
            replayable = False
            facts.append({name: _summary(attributes.get(name)) for name in (*_MODULE_INTERNALS, "forward")})
        is_checkpointed = module.training and attributes.get("gradient_checkpointing")  # that reads the RNG on the host
        replayable = replayable and not is_checkpointed and _allows_replay(module, classes)
    return Fingerprint(facts, replayable)


def count_hooks() -> int:
    """A number that grows whenever a hook is added to any module. Unlike a fingerprint, it can be read each token."""
    return RemovableHandle.next_id


def _allows_replay(module: nn.Module, classes: ModelClasses) -> bool:
    kind = type(module)
    has_flag = "replayable" in vars(module) or hasattr(kind, "replayable")  # `hasattr` on a module is slow
    if has_flag and not module.replayable:
        return False
    return kind.__module__.startswith(_KNOWN_PACKAGES) or isinstance(module, classes.replayable)


def _is_plain_tensor(x: Tensor) -> bool:
    return type(x) is nn.Parameter or type(x) is Tensor


def _is_torchao(x: Any) -> bool:
    """Whether `x` is a weight that torchao has quantised. Its operators only launch kernels on its inner tensors."""
    return type(x).__module__.startswith("torchao.") and hasattr(x, "__tensor_flatten__")


def _summary(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if _is_plain_tensor(value):
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    if _is_torchao(value):
        names, settings = value.__tensor_flatten__()
        return type(value), repr(settings), [_summary(getattr(value, name)) for name in names]
    if isinstance(value, dict):
        return {key: _summary(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_summary(item) for item in value]
    return id(value)


class ModelGuard:
    """Watches a model whose graphs and states outlive a call, as in the engine.

    Attributes:
        fingerprint: The latest. It is a new object only once graphs have gone stale.
    """

    def __init__(self, model: nn.Module, device: torch.device, classes: ModelClasses, use_graphs: bool = True) -> None:
        self._model, self._device, self._classes, self._use_graphs = model, device, classes, use_graphs
        self._checksum: Tensor | None = None
        self._differs: Tensor | None = None  # on the device, so that noting a checksum never waits
        self._adopt(fingerprint(model, device, classes))

    def _adopt(self, current: Fingerprint) -> None:
        modules = list(self._model.modules())
        self._with_weights = [module for module in modules if own_parameters(module)]
        self._with_buffers = [module for module in modules if own_buffers(module)]
        self._parents = [module for module in modules if own_children(module)]
        self._graphs = GraphCache(self._device, self._use_graphs and current.replayable)
        self._forget_values()
        self.fingerprint = current
        self._addresses, self._versions = self._marks()

    def poll(self, thorough: bool) -> bool:
        """Returns whether the model computes something else than at the last poll, as far as the host can tell.

        It sees replaced weights and modules, and counted writes. A `thorough` one also sees settings and hooks.
        """
        addresses, versions = self._marks()
        is_replaced = addresses != self._addresses
        if thorough or is_replaced:
            current = fingerprint(self._model, self._device, self._classes)
            if is_replaced or current != self.fingerprint:
                self._adopt(current)
                return True
        if versions == self._versions:
            return False
        self._forget_values()
        self._versions = versions
        return True

    def note_values(self) -> None:
        """Takes a checksum of all weights and buffers, without waiting for the device.

        Only this sees fused optimisers and writes through `.data`, which leave a tensor's version alone.
        """
        current = self._graphs.run(None, torch.empty(0, device=self._device), self._take_checksum)
        if self._checksum is not None:
            differs = current != self._checksum
            self._differs = differs if self._differs is None else self._differs | differs
        self._checksum = current

    def values_have_changed(self) -> bool:
        """Whether two checksums have differed since this, or `poll`, last reported a change. Waits for the device."""
        differs, self._differs = self._differs, None
        return differs is not None and bool(differs)

    def _take_checksum(self, _: Tensor) -> StepResult:
        return StepResult(checksum((*self._model.parameters(), *self._model.buffers()), self._device))

    def _forget_values(self) -> None:
        self._checksum = self._differs = None

    def _marks(self) -> tuple[list[int], list[int | None]]:
        weights = [x for module in self._with_weights for x in own_parameters(module).values() if x is not None]
        buffers = [x for module in self._with_buffers for x in own_buffers(module).values() if x is not None]
        children = [id(child) for module in self._parents for child in own_children(module).values()]
        addresses = [x.data_ptr() if _is_plain_tensor(x) else id(x) for x in weights + buffers]
        return children + addresses, [tensor_version(x) for x in weights]
