"""ABC: the standard decoder with `ABCAttention` as its mixer."""

from typing import Any

from fla.layers.abc import ABCAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["ABCBlock", "ABCConfig", "ABCForCausalLM", "ABCModel"]


class SlotConfig(DecoderConfig):
    """Takes `exapnd_k` and `exapnd_v` for `expand_k` and `expand_v`, which win, and which alone are saved."""

    expand_k: float = 1
    expand_v: float = 1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for side in "kv":
            setattr(self, f"expand_{side}", kwargs.get(f"expand_{side}", vars(self).pop(f"exapnd_{side}")))


class ABCConfig(SlotConfig):
    """Configures the ABC model. `ABCAttention` describes the mixer's fields."""

    model_type = "abc"

    gate_low_rank_dim: int = 16  # has no effect
    clamp_min: float | None = -32
    clamp_max: float | None = 32
    num_heads: int = 4
    num_slots: int | None = 64
    use_short_conv: bool = False
    conv_size: int = 4
    exapnd_k: float = 0.5
    exapnd_v: float = 1
    elementwise_affine: bool = True
    use_rope: bool = True
    expand_k: float = exapnd_k


class ABCBlock(Block):
    """A block whose mixer is `ABCAttention`."""

    def build_mixer(self, config: ABCConfig, layer_idx: int) -> ABCAttention:
        return config.build(ABCAttention, layer_idx)


class ABCModel(Decoder):
    """The ABC decoder, which returns hidden states."""

    config_class = ABCConfig
    block_class = ABCBlock


@register
class ABCForCausalLM(CausalLM):
    """The ABC decoder with a language-model head."""

    model_class = ABCModel
