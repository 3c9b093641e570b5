"""Rotary positions stretched over a longer context: linearly, as in Llama 3, or by YaRN (Peng et al., 2023)."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fla.modules.rotary import RotaryEmbedding

__all__ = ["ScaledRotaryEmbedding"]


def _linear(frequencies: Tensor, base: float, factor: float) -> tuple[Tensor, float]:
    return frequencies / factor, 1.0


def _llama3(
    frequencies: Tensor,
    base: float,
    factor: float,
    original_max_position_embeddings: int,
    low_freq_factor: float,
    high_freq_factor: float,
) -> tuple[Tensor, float]:
    turns = frequencies * (original_max_position_embeddings / math.tau)
    kept = ((turns - low_freq_factor) / max(high_freq_factor - low_freq_factor, 1e-9)).clamp(0, 1)
    return (frequencies / factor).lerp(frequencies, kept), 1.0


def _yarn(
    frequencies: Tensor,
    base: float,
    factor: float,
    original_max_position_embeddings: int,
    beta_fast: float = 32,
    beta_slow: float = 1,
    truncate: bool = True,
    attention_factor: float | None = None,
    mscale: float = 0,
    mscale_all_dim: float = 0,
) -> tuple[Tensor, float]:
    pairs, turns = len(frequencies), original_max_position_embeddings / math.tau
    # The pairs of channels that make `beta_fast` and `beta_slow` turns in the original context.
    low, high = (pairs * math.log(turns / beta) / math.log(base) for beta in (beta_fast, beta_slow))
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    stretched = ((torch.arange(pairs, device=frequencies.device) - low) / (high - low or 1e-3)).clamp(0, 1)
    if attention_factor is None:
        growth = 0.1 * math.log(max(factor, 1))
        over, under = (mscale, mscale_all_dim) if mscale and mscale_all_dim else (1, 0)
        attention_factor = (1 + over * growth) / (1 + under * growth)
    return frequencies.lerp(frequencies / factor, stretched.float()), attention_factor


_RULES: dict[str, Callable[..., tuple[Tensor, float]]] = {"linear": _linear, "llama3": _llama3, "yarn": _yarn}


class ScaledRotaryEmbedding(RotaryEmbedding):
    """`rope_scaling` has the keys that transformers uses: `rope_type`, and the parameters of that rule above."""

    def __init__(self, dim: int, base: float, rope_scaling: dict[str, Any]) -> None:
        super().__init__(dim, base)
        self.scaling = {key: value for key, value in rope_scaling.items() if value is not None}
        self.rope_type = self.scaling.pop("rope_type", None)
        if self.rope_type not in _RULES:
            raise ValueError(f"`rope_type` in `rope_scaling` must be one of {list(_RULES)}, got {self.rope_type!r}")
        try:
            inspect.signature(_RULES[self.rope_type]).bind(None, base, **self.scaling)
        except TypeError as error:
            raise ValueError(f"`rope_scaling` does not fit {self.rope_type!r}: {error}") from None
        for key, value in self.scaling.items():
            if not isinstance(value, int | float) or not (value > 0 or key.startswith(("mscale", "truncate"))):
                raise ValueError(f"`{key}` in `rope_scaling` must be a positive number, got {value!r}")

    def frequencies(self, device: torch.device) -> tuple[Tensor, float]:
        return _RULES[self.rope_type](super().frequencies(device)[0], self.base, **self.scaling)
