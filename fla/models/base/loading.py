"""Checkpoints and configs in older forms. They convert or raise, and never leave a weight at its random start."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, modeling_utils

from fla._compat.hf_auto import accept_byte_order_marks

__all__ = ["Loading"]

accept_byte_order_marks(GenerationConfig)  # without a file of its own it reads config.json

# Old names of config fields. flash-linear-attention ignores them, and a checkpoint must give the same logits here.
_RENAMED = {
    "attention_bias": "qkv_bias",
    "layer_norm_epsilon": "norm_eps",
    "rms_norm": "rmsnorm",
    "rms_norm_eps": "norm_eps",
    "time_step_floor": "dt_init_floor",
    "time_step_max": "dt_max",
    "time_step_min": "dt_min",
}


class Loading(PreTrainedModel):
    """Converts old layouts in `from_pretrained` and `load_state_dict`."""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        for old, new in _RENAMED.items():
            if new in config._fields and getattr(config, old, getattr(config, new)) != getattr(config, new):
                warnings.warn(
                    f"`{old}` is ignored: the field is now `{new}`, and is {getattr(config, new)}", stacklevel=1
                )

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        """As transformers', but raises if a layer both lacks tensors and has some that it does not know."""
        loaded: Any = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        model, report = loaded
        if not kwargs.get("ignore_mismatched_sizes"):
            _refuse_unknown_layout(report["missing_keys"], report["unexpected_keys"])
        return loaded if output_loading_info else model

    @classmethod
    def _load_pretrained_model(  # type: ignore[override]  # the later parameters change between releases
        cls, model: "Loading", state_dict: dict | None, checkpoint_files: list[str] | None, *args: Any, **kwargs: Any
    ) -> Any:
        files = [] if state_dict is not None else checkpoint_files or []
        shapes = {key: shape for file in files for key, shape in _read_shapes(file).items()}
        if splits := _find_old_tensors(model, shapes or _shapes(state_dict or {})):
            state_dict = dict(state_dict or {})
            for file in files:
                state_dict.update(modeling_utils.load_state_dict(file))
            _convert(state_dict, splits)
            checkpoint_files = None
            if "sharded_metadata" in kwargs:  # it lists the old keys
                kwargs["sharded_metadata"] = None
        return super()._load_pretrained_model(model, state_dict, checkpoint_files, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any, **kwargs: Any) -> None:
        _convert(state_dict, _find_old_tensors(self, _shapes(state_dict), prefix))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _shapes(tensors: Mapping[str, Any]) -> dict[str, Sequence[int]]:
    return {key: x.shape for key, x in tensors.items() if isinstance(x, Tensor)}


def _read_shapes(file: str) -> dict[str, Sequence[int]]:
    if not str(file).endswith(".safetensors"):
        return _shapes(modeling_utils.load_state_dict(file, map_location="meta"))
    with safe_open(file, "pt") as tensors:
        return {key: tensors.get_slice(key).get_shape() for key in tensors.keys()}  # noqa: SIM118


def _find_old_tensors(model: Loading, shapes: Mapping[str, Sequence[int]], prefix: str = "") -> dict[str, list[str]]:
    """For each key of an old layout, the present keys among which its rows are divided. A mere copy gets none."""
    modules: dict[str, nn.Module] = dict(model.base_model.named_modules())
    splits: dict[str, list[str]] = {}
    for key, shape in shapes.items():
        if not (found := re.fullmatch(r"(.*?)(embedding\.weight|x_x|gate_proj\.weight|feature_map_k\..*)", key)):
            continue
        path, name = found.groups()
        owner = modules.get(path.removeprefix(prefix).removeprefix(f"{model.base_model_prefix}.").removesuffix("."))
        up_rows = getattr(getattr(owner, "up_proj", None), "out_features", None)
        if name == "embedding.weight" and hasattr(owner, "embeddings"):
            names = ["embeddings.weight"]
        elif name == "x_x" and hasattr(owner, "x_r") and shape[0] == 6:
            names = [f"x_{letter}" for letter in "rwkvag"]
        elif name == "gate_proj.weight" and shape[0] / 2 == up_rows:
            names = ["gate_proj.weight", "up_proj.weight"]
        elif name.startswith("feature_map_k") and getattr(owner, "tie_feature_map_qk", False):
            names, splits[key] = [name.replace("_k", "_q", 1)], []
        else:
            continue
        if not any(path + new in shapes for new in names if new != name):
            splits[key] = [path + new for new in names]
    return splits


def _convert(state_dict: dict[str, Tensor], splits: Mapping[str, list[str]]) -> None:
    for old, keys in splits.items():
        whole = state_dict.pop(old)
        whole = whole[:, None] if old.endswith("x_x") else whole
        for index, key in enumerate(keys):
            state_dict[key] = whole.chunk(len(keys))[index].clone()  # parameters that share memory cannot be saved


def _refuse_unknown_layout(missing: Collection[str], unexpected: Collection[str]) -> None:
    def layer(key: str) -> str:
        return found[1] if (found := re.search(r"\.(\d+)\.", key)) else ""

    unknown = {layer(key): key for key in sorted(unexpected) if not key.startswith("lm_head.")}
    for key in sorted(missing):
        if layer(key) in unknown:
            raise ValueError(
                f"the checkpoint lacks `{key}` and has the unknown `{unknown[layer(key)]}`: its layout is not this "
                "model's. Pass `ignore_mismatched_sizes=True` to start the missing weights afresh."
            )
