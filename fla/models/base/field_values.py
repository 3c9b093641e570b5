"""Checks and conversions for the values of config fields, which come from JSON."""

import math
from collections.abc import Sequence
from typing import Any, get_args, get_origin


def require(holds: bool, name: str, wanted: str, value: Any) -> None:
    if not holds:
        raise ValueError(f"`{name}` must be {wanted}, got {value!r}")


def is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def as_entries(field: Any) -> list[dict[str, Any]]:
    """Returns a field that holds None, one dict or a list of dicts as a list."""
    if field is None:
        return []
    return field if isinstance(field, list) else [field]


def coerced(name: str, value: Any, annotation: Any) -> Any:
    """Returns `value` as the scalar type in `annotation`, so 4.0 as 4 where an integer is wanted."""
    if get_origin(annotation) is Sequence:
        require(isinstance(value, list | tuple), name, "a list", value)
        return value
    kinds = get_args(annotation) or (annotation,)
    if float in kinds and hasattr(value, "__float__"):
        require(math.isfinite(value), name, "finite", value)
    if not set(kinds) <= {int, float, bool, str, type(None)} or type(value) in kinds:
        return value
    if value is None and bool in kinds:
        return False
    if not isinstance(value, str | bool) and hasattr(value, "__float__"):
        if float in kinds:
            return value if type(value) is int else float(value)
        if float(value).is_integer() and (int in kinds or (bool in kinds and value in (0, 1))):
            return int(value) if int in kinds else bool(value)
    raise ValueError(f"`{name}` must be {getattr(annotation, '__name__', annotation)}, got {value!r}")


def with_integers(name: Any, value: Any) -> Any:
    """Returns nested options with 4.0 read as 4. Rotary settings stay floats, as transformers wants them."""
    if str(name).startswith("rope"):
        return value
    if type(value) is dict:
        return {key: with_integers(key, entry) for key, entry in value.items()}
    if type(value) is list:
        return [with_integers(name, entry) for entry in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
