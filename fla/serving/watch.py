"""Which models can be served, and what has happened to one between requests, as in reinforcement learning."""

from typing import Any

from fla._compat.signatures import original
from fla._compat.torch_internals import own_children, own_parameters, tensor_version
from fla.models.base.causal_lm import CausalLM


def check_model(model: Any) -> None:
    if not isinstance(model, CausalLM):
        raise TypeError(
            f"`model` must be a `fla` language model, got {type(model).__name__}. `fla.from_transformers` converts "
            "others, and `load_adapter` takes the place of a PEFT wrapper"
        )
    if not all(original(type(part).forward).__module__.startswith("fla.") for part in (model, model.get_decoder())):
        raise TypeError(f"{type(model).__name__} has a `forward` of its own, which the engine would not run")
    if len(devices := {str(parameter.device) for parameter in model.parameters()}) > 1 or "meta" in devices:
        raise ValueError(f"`model` must have all its weights on one device, got {sorted(devices)}")
    if model.training:
        raise ValueError("`model` is in training mode: call `model.eval()` first")


def _version(x: Any) -> object:
    """Where writes are not counted, a value that never compares equal."""
    version = tensor_version(x)
    return object() if version is None else version


class ModelWatch:
    """A look costs a small part of a `fingerprint`, since it delays a first token."""

    def __init__(self, model: CausalLM) -> None:
        self.model, self.modules, self.placement = model, list(model.modules()), (model.device, model.dtype)
        self.addresses, self.versions = self._marks()

    def look(self) -> tuple[bool, bool]:
        """Whether weights or modules have been replaced since the last look, and whether anything has changed."""
        addresses, versions = self._marks()
        replaced = addresses != self.addresses
        if replaced or self.model.training:
            check_model(self.model)
            if (placement := (self.model.device, self.model.dtype)) != self.placement:
                raise ValueError(f"`model` has gone from {self.placement} to {placement}: make a new engine")
            self.modules = list(self.model.modules())
            addresses, versions = self._marks()
        changed = replaced or versions != self.versions
        self.addresses, self.versions = addresses, versions
        return replaced, changed

    def _marks(self) -> tuple[list[int], list[object]]:
        weights = [x for module in self.modules for x in own_parameters(module).values() if x is not None]
        children = [id(child) for module in self.modules for child in own_children(module).values()]
        return children + [x.data_ptr() for x in weights], [0 if x.is_inference() else _version(x) for x in weights]
