"""LightNet: the standard decoder with `LightNetAttention` as its mixer."""

import warnings
from typing import Any

from fla.layers.base.mixer import Mixer
from fla.layers.lightnet import LightNetAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["LightNetBlock", "LightNetConfig", "LightNetForCausalLM", "LightNetModel"]


class LightNetConfig(DecoderConfig):
    """Configures the LightNet model. `LightNetAttention` describes the mixer's fields."""

    model_type = "lightnet"

    attn_mode: str = "chunk"
    num_heads: int | None = None
    expand_ratio: int | None = 128
    use_short_conv: bool = False
    conv_size: int = 4
    gate_low_rank_dim: int = 128
    elementwise_affine: bool = True


class LightNetBlock(Block):
    """A block whose mixer is `LightNetAttention`."""

    def build_mixer(self, config: LightNetConfig, layer_idx: int) -> LightNetAttention:
        return config.build(LightNetAttention, layer_idx)

    def build_attention(self, config: LightNetConfig, entry: dict[str, Any]) -> Mixer:
        if entry["rope_theta"] != 10000:
            warnings.warn("`rope_theta` is ignored: LightNet's checkpoints were trained with 10000", stacklevel=1)
        return super().build_attention(config, entry | {"rope_theta": 10000.0})


class LightNetModel(Decoder):
    """The LightNet decoder, which returns hidden states."""

    config_class = LightNetConfig
    block_class = LightNetBlock


@register
class LightNetForCausalLM(CausalLM):
    """The LightNet decoder with a language-model head."""

    model_class = LightNetModel
