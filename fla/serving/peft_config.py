"""Reads PEFT's `adapter_config.json`, and refuses whatever is not plain LoRA."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others also change the base weights
# An option that is not listed here must be unset, so that a new one of PEFT's is never ignored.
_READ = {"peft_type", "init_lora_weights", "lora_alpha", "alpha_pattern", "use_rslora"}
_SHOWN_BY_THE_TENSORS = {
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
}
_WITHOUT_EFFECT = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "megatron_config", "megatron_core", "qalora_group_size", "runtime_config"),
    *("loftq_config", "eva_config", "corda_config", "lora_ga_config"),  # settings of `init_lora_weights`
}
_ALLOWED = _READ | _SHOWN_BY_THE_TENSORS | _WITHOUT_EFFECT


class LoraScaling(NamedTuple):
    """The factor on an adapter's update."""

    alpha: float
    alpha_patterns: list[tuple[re.Pattern[str], float]]
    is_rank_stabilized: bool

    def factor(self, path: str, rank: int) -> float:
        """For the module at `path`."""
        alpha = next((alpha for pattern, alpha in self.alpha_patterns if pattern.fullmatch(path)), self.alpha)
        return alpha / (rank**0.5 if self.is_rank_stabilized else rank)


def read_config(file: Path) -> LoraScaling:
    try:
        config = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{file} must hold a JSON object, got {type(config).__name__}")
    refused = [key for key, value in config.items() if value and key not in _ALLOWED]
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused.insert(0, "init_lora_weights")
    if config.get("peft_type") != "LORA":
        refused.insert(0, "peft_type")
    if refused:
        raise ValueError(f"only plain LoRA can be served, but {file} has `{refused[0]}={config.get(refused[0])!r}`")
    patterns, rslora = config.get("alpha_pattern") or {}, config.get("use_rslora")
    if not isinstance(patterns, dict):
        raise ValueError(f"`alpha_pattern` in {file} must map module names to numbers, got {patterns!r}")
    if not isinstance(rslora, bool | None):
        raise ValueError(f"`use_rslora` in {file} must be true or false, got {rslora!r}")
    alphas = [(_pattern(file, key), _number(file, f"alpha_pattern[{key!r}]", x)) for key, x in patterns.items()]
    return LoraScaling(_number(file, "lora_alpha", config.get("lora_alpha")), alphas, bool(rslora))


def _pattern(file: Path, key: str) -> re.Pattern[str]:
    try:
        return re.compile(rf"(.*\.)?({key})")
    except re.error as error:
        raise ValueError(f"`alpha_pattern` in {file} has the key {key!r}, which is no pattern: {error}") from None


def _number(file: Path, name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not -math.inf < value < math.inf:
        raise ValueError(f"`{name}` in {file} must be a finite number, got {value!r}")
    return value
