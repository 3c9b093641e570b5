"""Detects changes to a model, which make captured graphs and cached states stale."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fla._compat.torch_internals import own_buffers, own_children, own_parameters, tensor_version
from fla.utils.modules import is_unmodified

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


def fingerprint(model: nn.Module, device: torch.device, classes: ModelClasses) -> Fingerprint:
    """Walks the whole model, under the current autocast and inference mode."""
    matmul, config = torch.backends.cuda.matmul, getattr(model, "config", None)
    facts: list[Any] = [
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        getattr(matmul, "fp32_precision", None) or matmul.allow_tf32,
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
        facts += [type(module), *children]
        for x in (*own_parameters(module).values(), *own_buffers(module).values()):
            replayable = replayable and (x is None or (_is_plain_tensor(x) and x.device == device))
            facts.append(_summary(x))
        if not isinstance(module, classes.containers):
            facts.append({name: _summary(attributes[name]) for name in attributes.keys() - _MODULE_INTERNALS})
        if not is_unmodified(module):  # its hooks are among the internals
            replayable = False
            facts.append({name: _summary(attributes.get(name)) for name in (*_MODULE_INTERNALS, "forward")})
        is_known = type(module).__module__.startswith(_KNOWN_PACKAGES) or isinstance(module, classes.replayable)
        replayable = replayable and is_known and not module.training and getattr(module, "replayable", True)
    return Fingerprint(facts, replayable)


def count_hooks() -> int:
    """A number that grows whenever a hook is added to any module. Unlike a fingerprint, it can be read each token."""
    return RemovableHandle.next_id


def _is_plain_tensor(x: Tensor) -> bool:
    return type(x) is nn.Parameter or type(x) is Tensor


def _summary(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if _is_plain_tensor(value):
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    if isinstance(value, dict):
        return {key: _summary(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_summary(item) for item in value]
    return id(value)


class Change(NamedTuple):
    """What has gone stale since the last look at a model."""

    graphs: bool
    states: bool


class ModelGuard:
    """Watches a model whose graphs and states outlive a call, as in the engine."""

    def __init__(self, model: nn.Module, device: torch.device, classes: ModelClasses) -> None:
        self._model, self._device, self._classes = model, device, classes
        self.fingerprint = fingerprint(model, device, classes)
        self._modules = list(model.modules())
        self._addresses, self._versions = self._marks()

    def poll(self) -> Change:
        """Detects replaced or updated weights, at a small part of a fingerprint's cost."""
        addresses, versions = self._marks()
        replaced = addresses != self._addresses
        if replaced:
            self.fingerprint = fingerprint(self._model, self._device, self._classes)
            self._modules = list(self._model.modules())
            addresses, versions = self._marks()
        change = Change(graphs=replaced, states=replaced or versions != self._versions)
        self._addresses, self._versions = addresses, versions
        return change

    def _marks(self) -> tuple[list[int], list[int | None]]:
        weights = [x for module in self._modules for x in own_parameters(module).values() if x is not None]
        children = [id(child) for module in self._modules for child in own_children(module).values()]
        addresses = [x.data_ptr() if _is_plain_tensor(x) else id(x) for x in weights]
        return children + addresses, [tensor_version(x) for x in weights]
