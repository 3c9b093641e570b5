"""The ties between our models and transformers' `PreTrainedModel`: loading and initialisation."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn
from transformers import GenerationConfig, PreTrainedModel, modeling_utils

from fla._compat.hf_auto import accept_byte_order_marks
from fla._compat.parameter_order import FORWARD_PARAMETERS, listed_order
from fla._compat.signatures import reordered
from fla.models.base.foreign_fields import warn_of_ignored_keys
from fla.models.base.legacy_checkpoints import (
    find_old_tensors,
    read_shapes,
    refuse_unknown_layout,
    split_old_tensors,
    tensor_shapes,
    warn_of_unread_tensors,
)
from fla.models.base.remote_code import own_class_and_config
from fla.modules.init import apply_initialisers

__all__ = ["Loading", "Pretrained"]

accept_byte_order_marks(GenerationConfig)  # without a file of its own it reads config.json

# Rounded to bfloat16, these would be off by a percent or two in each step.
_DECAY_PARAMETERS = ("A_log", "A1_log", "A2_log", "dt_bias", "dt1_bias", "dt2_bias")


class Loading(PreTrainedModel):
    """Converts old layouts in `from_pretrained` and `load_state_dict`."""

    auto_name: ClassVar[str] = "AutoModel"  # the Auto class that loads this kind of model

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(_with_own_attention(config), *args, **kwargs)
        warn_of_ignored_keys(config)

    if hasattr(PreTrainedModel, "_autoset_attn_implementation"):  # older releases check before they construct

        @classmethod
        def _autoset_attn_implementation(cls, config: Any, *args: Any, **kwargs: Any) -> Any:
            return super()._autoset_attn_implementation(_with_own_attention(config), *args, **kwargs)  # type: ignore[misc]

    def post_init(self) -> None:
        super().post_init()
        if names := {name.rpartition(".")[2] for name in _decay_parameters(self)}:
            self._keep_in_fp32_modules_strict = {*(self._keep_in_fp32_modules_strict or ()), *names}

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        """As transformers', but warns of tensors that nothing reads, and raises if their layer also lacks some."""
        path = args[0] if args else kwargs.get("pretrained_model_name_or_path")
        if (own := own_class_and_config(cls, path, kwargs)) is not None:
            return own[0].from_pretrained(*args, output_loading_info=output_loading_info, **kwargs | {"config": own[1]})
        loaded: Any = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        model, report = loaded
        if not kwargs.get("ignore_mismatched_sizes"):
            refuse_unknown_layout(report["missing_keys"], report["unexpected_keys"])
        warn_of_unread_tensors(report["unexpected_keys"])
        _narrow_decays(model)
        return loaded if output_loading_info else model

    @classmethod
    def _load_pretrained_model(  # type: ignore[override]  # the later parameters change between releases
        cls, model: "Loading", state_dict: dict | None, checkpoint_files: list[str] | None, *args: Any, **kwargs: Any
    ) -> Any:
        files = [] if state_dict is not None else checkpoint_files or []
        shapes = {key: shape for file in files for key, shape in read_shapes(file).items()}
        if splits := find_old_tensors(model, shapes or tensor_shapes(state_dict or {})):
            state_dict = dict(state_dict or {})
            for file in files:
                state_dict.update(modeling_utils.load_state_dict(file))
            split_old_tensors(state_dict, splits)
            checkpoint_files = None
            if "sharded_metadata" in kwargs:  # it lists the old keys
                kwargs["sharded_metadata"] = None
        return super()._load_pretrained_model(model, state_dict, checkpoint_files, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any, **kwargs: Any) -> None:
        split_old_tensors(state_dict, find_old_tensors(self, tensor_shapes(state_dict), prefix))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Pretrained(Loading):
    """The base of `Decoder` and `CausalLM`: their settings for transformers, and the initial values of weights."""

    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _skip_keys_device_placement: ClassVar[list[str]] = ["past_key_values", "cache"]  # type: ignore[misc]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if order := listed_order(FORWARD_PARAMETERS, cls):
            cls.forward = reordered(cls.forward, order)  # type: ignore[method-assign]

    def _initialize_weights(self, module: Any, *args: Any, **kwargs: Any) -> None:
        """Unlike transformers', this does not skip a module whose parameters all belong to its children."""
        tensors = [*module.parameters(False), *module.buffers(False)] or list(_resettable_parameters(module))
        # A module on the meta device must not be marked as done: `post_init` comes again after `to_empty`.
        if not _is_marked(module) and not all(x.is_meta for x in tensors):
            self._init_weights(module)
            module._is_hf_initialized = module._marked_by_initialiser = True

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """Runs after the module's children, so its `reset_parameters` may change their values too."""
        for buffer in (getattr(module, name) for name in getattr(module, "zeroed_buffers", ())):
            if buffer is not None and not _is_marked(buffer):
                buffer.zero_()
        if all(_is_marked(parameter) for parameter in _resettable_parameters(module)):
            return
        with _loaded_parameters_hidden(module):
            if isinstance(module, nn.Linear | nn.Conv1d | nn.Embedding):
                module.weight.normal_(0, self.config.initializer_range)
                if getattr(module, "bias", None) is not None:
                    module.bias.zero_()  # type: ignore[union-attr, operator]
            elif hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]
            else:
                own = [name for name, _ in module.named_parameters(recurse=False)]
                raise TypeError(f"{type(module).__name__} owns the parameters {own}, so it needs `reset_parameters`")
            apply_initialisers(module)

    def _returns_dict(self, return_dict: bool | None) -> bool:
        return self.config.return_dict is not False if return_dict is None else return_dict


def _with_own_attention(config: Any) -> Any:
    """Accepts any request for a fast attention kernel: all compute the same, and the layers choose their own."""
    if any(name in (getattr(config, "_attn_implementation", None) or "") for name in ("flash", "flex")):
        config._attn_implementation = "sdpa"
    return config


def _decay_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if name.rpartition(".")[2].startswith(_DECAY_PARAMETERS)}


def _narrow_decays(model: PreTrainedModel) -> None:
    """Gives the decay parameters the model's dtype if that rounds none of them, or if FSDP may need one dtype."""
    wide = [p for p in _decay_parameters(model).values() if p.dtype != model.dtype]
    is_exact = all(not p.is_meta and torch.equal(p, p.to(model.dtype).to(p.dtype)) for p in wide)
    is_a_rank = dist.is_available() and (dist.is_initialized() or dist.is_torchelastic_launched())
    if is_a_rank and not is_exact:
        warnings.warn(
            f"`A_log` and `dt_bias` are rounded to {model.dtype}, since FSDP needs one dtype. To keep them, load the "
            "model in float32 and train in mixed precision",
            stacklevel=3,
        )
    if is_a_rank or is_exact:
        for parameter in wide:
            parameter.data = parameter.data.to(model.dtype)


def _is_marked(module_or_tensor: Any) -> bool:
    """Whether transformers holds it to be loaded or initialised already."""
    return getattr(module_or_tensor, "_is_hf_initialized", False)


def _resets_children(module: nn.Module) -> bool:
    return hasattr(module, "reset_parameters") and not isinstance(module, PreTrainedModel)


def _resettable_parameters(module: nn.Module) -> Iterator[nn.Parameter]:
    return module.parameters(recurse=_resets_children(module))


@contextmanager
def _loaded_parameters_hidden(module: nn.Module) -> Iterator[None]:
    """Lets initialisers write into stand-ins for the parameters that a checkpoint supplied."""
    loaded = []
    for owner in module.modules() if _resets_children(module) else [module]:
        # transformers 4.53 marks only the modules that it has loaded, and not their parameters.
        is_loaded = owner is not module and _is_marked(owner) and not hasattr(owner, "_marked_by_initialiser")
        loaded += [(owner, name, p) for name, p in owner.named_parameters(recurse=False) if is_loaded or _is_marked(p)]
    for owner, name, parameter in loaded:
        setattr(owner, name, nn.Parameter(torch.empty_like(parameter), requires_grad=False))
    try:
        yield
    finally:
        for owner, name, parameter in loaded:
            setattr(owner, name, parameter)
