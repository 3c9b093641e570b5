"""`generate` of a patched hybrid: plain text goes to a twin of ours, which decodes by CUDA graph."""

import copy
import inspect
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from fla._compat.torch_internals import has_forward_hooks
from fla.interop.convert.configs import ARCHITECTURES
from fla.interop.patch.decoder import find_decoder
from fla.interop.patch.recipe import by_name, positional_names
from fla.interop.patch.twin import Twin
from fla.models.base.wrappers import is_wrapped_by_trl
from fla.runtime.cuda_graph import has_graphs
from fla.utils.modules import is_unmodified, only_asks_for_gradients

_PLAIN_ARGUMENTS = (
    "inputs",
    "input_ids",
    "attention_mask",
    "generation_config",
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "streamer",
    "tokenizer",
)
# These return or choose transformers' own cache, draft with its code, or ask for no graph.
_ORIGINAL_OPTIONS = (
    "return_dict_in_generate",
    "cache_implementation",
    "prompt_lookup_num_tokens",
    "assistant_early_exit",
    "is_assistant",
    "use_mtp",
    "penalty_alpha",
    "dola_layers",
    "disable_compile",
)


class _Known(NamedTuple):
    """A model's twin, or None if it can have none, and the config and shapes for which that holds."""

    description: Any
    twin: Twin | None


_known: "WeakKeyDictionary[nn.Module, _Known]" = WeakKeyDictionary()  # not on the model, which is copied and pickled


def forget_twin(model: nn.Module) -> None:
    """Frees the CUDA graphs that `model` has kept."""
    _known.pop(model, None)


def graph_generate(original: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a `generate` that calls `original` wherever the twin might differ from it."""
    names = positional_names(inspect.unwrap(original))

    @wraps(original)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = _text_arguments(self, by_name(names, args, kwargs))
        tensors = None if arguments is None else _plain_tensors(self)
        twin = None if tensors is None else _twin_of(self, tensors)
        if twin is None or not twin.lock.acquire(blocking=False):  # another thread has it
            return original(self, *args, **kwargs)
        assert arguments is not None and tensors is not None
        try:
            with twin.using(tensors) as model:
                model.generation_config = self.generation_config
                return model.generate(**arguments)
        finally:
            twin.lock.release()

    return generate


def _text_arguments(model: Any, given: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the arguments for the twin, or None if the call has images, a cache or anything else of its own."""
    arguments = dict(given)
    marks = arguments.pop("mm_token_type_ids", None)  # processors send these with text too
    if not has_graphs(model.device) or (marks is not None and marks.any()):
        return None
    for name, value in given.items():
        if name not in (*_PLAIN_ARGUMENTS, "mm_token_type_ids") and not hasattr(model.generation_config, name):
            if value is not None and not (name == "synced_gpus" and value is False):
                return None
            del arguments[name]
    if is_wrapped_by_trl(model) and arguments.get("generation_config") is not None:
        arguments["generation_config"] = copy.copy(arguments["generation_config"])
        arguments["generation_config"].disable_compile = False  # its rollouts always set this, against `torch.compile`
    configs = (model.generation_config, arguments.get("generation_config"))
    for name in _ORIGINAL_OPTIONS:
        if arguments.get(name) or any(getattr(config, name, None) for config in configs):
            return None
    return arguments


def _plain_tensors(model: Any) -> dict[str, Tensor] | None:
    """Returns the text model's tensors, or None if it has adapters, hooks, dropout or anything but local weights."""
    decoder, head = find_decoder(model), model.get_output_embeddings()
    if decoder is None or head is None or decoder.config.model_type not in ARCHITECTURES:
        return None
    if model.training and getattr(decoder.config, "attention_dropout", 0):
        return None
    replaced = {name for name, value in vars(model).items() if _replaces_method(model, name, value)}
    in_trl = is_wrapped_by_trl(model)  # whose `forward` changes only calls with labels
    if replaced - ({"forward"} if in_trl else set()):  # prompt tuning replaces one
        return None
    tensors: dict[str, Tensor] = {}
    for name, module in model.named_modules():
        if module is model and in_trl:
            is_unchanged = not has_forward_hooks(module, None)
        else:
            is_unchanged = is_unmodified(module, only_asks_for_gradients)
        if not (is_unchanged and type(module).__module__.startswith(("transformers.", "torch.nn.modules."))):
            return None
        if module is decoder or module is head:
            tensors |= module.state_dict(prefix=f"{name}.")
    device = model.device
    is_plain = all(type(x) is Tensor and x.device == device and x.is_contiguous() for x in tensors.values())
    return tensors if is_plain and not getattr(model.config, "quantization_config", None) else None


def _replaces_method(model: nn.Module, name: str, value: Any) -> bool:
    method = getattr(type(model), name, None)
    return inspect.isfunction(method) and getattr(value, "__func__", None) is not method


def _check_norm_groups(model: nn.Module) -> None:
    """Our Mamba-2 normalises each group. Older releases of transformers normalise all at once."""
    for module in model.modules():
        norm = getattr(module, "norm", None)
        has_groups = hasattr(norm, "group_size") or hasattr(norm, "n_groups")
        if getattr(module, "n_groups", 1) > 1 and norm is not None and not has_groups:
            raise ValueError(f"{type(norm).__name__} does not normalise its {module.n_groups} groups separately")


def _twin_of(model: Any, tensors: dict[str, Tensor]) -> Twin | None:
    config = find_decoder(model).config
    description = config.to_dict(), {key: x.shape for key, x in tensors.items()}
    if model not in _known or _known[model].description != description:
        try:
            _check_norm_groups(model)
            twin = Twin(config, tensors)
        except ValueError as error:
            warnings.warn(f"{type(model).__name__} decodes without a CUDA graph: {error}", stacklevel=3)
            twin = None
        _known[model] = _Known(description, twin)
    return _known[model].twin
