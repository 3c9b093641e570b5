"""The field `attn`, for configs that are not built on `DecoderConfig`."""

from typing import Any

from fla.models.base.field_values import as_entries
from fla.models.base.layer_spec import completed_attn

__all__ = [
    "get_attention_spec",
    "get_hybrid_attention_spec",
    "normalize_hybrid_attention_config",
    "parse_attention_config",
]


def parse_attention_config(attn: dict | list | None, *, num_hidden_layers: int) -> dict | list | None:
    """Returns a copy of `attn` with its defaults filled in, or raises a `ValueError`. Unknown keys are kept."""
    return completed_attn(attn, num_hidden_layers)


def get_attention_spec(attn: dict | list | None, *, layer_idx: int) -> dict[str, Any] | None:
    """Returns the entry of `attn` that lists this layer, if any."""
    return next((entry for entry in as_entries(attn) if layer_idx in entry["layers"]), None)


normalize_hybrid_attention_config, get_hybrid_attention_spec = parse_attention_config, get_attention_spec
