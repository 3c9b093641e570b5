"""Warns of config keys that change the logits in other libraries, or did in older releases, but do nothing here."""

import warnings
from typing import Any

from fla.layers.base.linear import warn_of_output_norm

# Old names of config fields. Upstream FLA ignores them, and a checkpoint must give the same logits here.
_RENAMED = {
    "attention_bias": "qkv_bias",
    "layer_norm_epsilon": "norm_eps",
    "rms_norm": "rmsnorm",
    "rms_norm_eps": "norm_eps",
    "time_step_floor": "dt_init_floor",
    "time_step_max": "dt_max",
    "time_step_min": "dt_min",
}
# Each key's value that changes nothing, and the field that does its job here, if any.
_FOREIGN = {
    "logit_scale": (1, "multipliers"),
    "logits_scaling": (1, "multipliers"),
    "lm_head_multiplier": (1, "multipliers"),
    "output_multiplier": (1, "multipliers"),
    "embedding_multiplier": (1, "multipliers"),
    "residual_multiplier": (1, "multipliers"),
    "attention_multiplier": (None, "attn_options"),
    "partial_rotary_factor": (1, "attn_options"),
    "rope_scaling": (None, "attn_options"),
    "sliding_window": (None, "attn"),
    "attn_logit_softcapping": (0, None),
    "final_logit_softcapping": (0, None),
    "logit_softcapping": (0, None),
}


def warn_of_ignored_keys(config: Any) -> None:
    fields, given = config.field_names(), vars(config)
    for old, new in _RENAMED.items():
        if new in fields and getattr(config, old, getattr(config, new)) != getattr(config, new):
            warnings.warn(f"`{old}` is ignored: the field is now `{new}`, and is {getattr(config, new)}", stacklevel=1)
    for name, (neutral, ours) in _FOREIGN.items():
        if name not in fields and given.get(name) not in (None, neutral):
            advice = f": see `{ours}`" if ours else ""
            warnings.warn(f"`{name}={given[name]}` is ignored by {config.model_type}{advice}", stacklevel=1)


def warn_of_ambiguous_fields(config_class: Any, saved: dict[str, Any]) -> None:
    """A file that lacks `output_norm_eps` may come from upstream FLA, whose releases differ on what it means."""
    norm_eps = saved.get("norm_eps", config_class.norm_eps)
    if "output_norm_eps" in config_class.field_names() and "output_norm_eps" not in saved and norm_eps != 1e-5:
        warn_of_output_norm(config_class.model_type, norm_eps)
