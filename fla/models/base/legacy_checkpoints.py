"""Checkpoints in older forms. They convert or raise, and never leave a weight at its random start."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel, modeling_utils

_HEADS = ("lm_head.", "score.")  # a model with another head, or with none, leaves these out on purpose
_NAMED_TENSORS = 8


def tensor_shapes(tensors: Mapping[str, Any]) -> dict[str, Sequence[int]]:
    return {key: x.shape for key, x in tensors.items() if isinstance(x, Tensor)}


def read_shapes(file: str) -> dict[str, Sequence[int]]:
    if not str(file).endswith(".safetensors"):
        return tensor_shapes(modeling_utils.load_state_dict(file, map_location="meta"))
    with safe_open(file, "pt") as tensors:
        return {key: tensors.get_slice(key).get_shape() for key in tensors.keys()}  # noqa: SIM118


def find_old_tensors(
    model: PreTrainedModel, shapes: Mapping[str, Sequence[int]], prefix: str = ""
) -> dict[str, list[str]]:
    """Maps each key of an old layout to the present keys that share its first axis. A mere copy gets none."""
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


def split_old_tensors(state_dict: dict[str, Tensor], splits: Mapping[str, list[str]]) -> None:
    for old, keys in splits.items():
        whole = state_dict.pop(old)
        whole = whole[:, None] if old.endswith("x_x") else whole
        for index, key in enumerate(keys):
            state_dict[key] = whole.chunk(len(keys))[index].clone()  # parameters that share memory cannot be saved


def refuse_unknown_layout(missing: Collection[str], unexpected: Collection[str]) -> None:
    def layer(key: str) -> str:
        return found[1] if (found := re.search(r"\.(\d+)\.", key)) else ""

    unknown = {layer(key): key for key in sorted(unexpected) if not key.startswith("lm_head.")}
    for key in sorted(missing):
        if layer(key) in unknown:
            raise ValueError(
                f"the checkpoint lacks `{key}` and has the unknown `{unknown[layer(key)]}`: its layout is not this "
                "model's. Pass `ignore_mismatched_sizes=True` to start the missing weights afresh."
            )


def warn_of_unread_tensors(unexpected: Collection[str]) -> None:
    """A later release of upstream FLA may have saved a tensor that changes the logits there."""
    # One key stands for its like in all layers, so that the list reaches every kind of tensor.
    kinds = {
        re.sub(r"\.\d+\.", ".", key): key for key in sorted(unexpected, reverse=True) if not key.startswith(_HEADS)
    }
    if kinds:
        named = sorted(kinds.values())[:_NAMED_TENSORS]
        others = sum(not key.startswith(_HEADS) for key in unexpected) - len(named)
        warnings.warn(
            f"nothing reads the checkpoint's {', '.join(f'`{key}`' for key in named)}"
            f"{f' and {others} more' if others else ''}, so the model may compute something else than the saved one",
            stacklevel=3,
        )
