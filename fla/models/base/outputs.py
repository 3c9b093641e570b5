"""The outputs of the models."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    CausalLMOutputWithPast,
    SequenceClassifierOutputWithPast,
)

from fla.models.base.cache import CACHE_KEY


class BothCacheNames:
    """Lets `past_key_values` be read without a warning where transformers has renamed that field to `cache`."""

    if CACHE_KEY == "cache":

        @property
        def past_key_values(self: Any) -> Any:
            return self.cache

        def _replace_old_cache_name(self: Any, key: str) -> str:
            is_old = key in ("past_key_values", "cache_params") and key not in self.__dataclass_fields__
            return "cache" if is_old else key


@dataclass
class DecoderOutput(BothCacheNames, BaseModelOutputWithPast):
    """The output of a decoder.

    Attributes:
        router_logits: One [B * T, experts] for each router, zero at the pads: first the mixers', then the experts'.
    """

    router_logits: tuple[Tensor, ...] | None = None


@dataclass
class CausalLMOutput(BothCacheNames, CausalLMOutputWithPast):
    """`aux_loss` is the routers' loss before its factor. Each of `router_logits` is [B * T, experts]."""

    aux_loss: Tensor | None = None
    router_logits: tuple[Tensor, ...] | None = None
    token_accuracy: Tensor | None = None


@dataclass
class ClassifierOutput(BothCacheNames, SequenceClassifierOutputWithPast):
    """`logits` are [sequences, labels], or [B, T, labels] from a token classifier."""
