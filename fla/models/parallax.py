"""The standard decoder with Parallax attention."""

from fla.layers.parallax import Parallax
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.decoder import Decoder
from fla.models.transformer import AttentionConfig

__all__ = ["ParallaxBlock", "ParallaxConfig", "ParallaxForCausalLM", "ParallaxModel"]


class ParallaxConfig(AttentionConfig):
    """Configures the Parallax model. `Parallax` describes the mixer's fields."""

    model_type = "parallax"

    max_position_embeddings: int | None = None


class ParallaxBlock(Block):
    """A block whose mixer is `Parallax`."""

    def build_mixer(self, config: ParallaxConfig, layer_idx: int) -> Parallax:
        return config.build(Parallax, layer_idx)


class ParallaxModel(Decoder):
    """The Parallax decoder, which returns hidden states."""

    config_class = ParallaxConfig
    block_class = ParallaxBlock


@register
class ParallaxForCausalLM(CausalLM):
    """The Parallax decoder with a language-model head."""

    model_class = ParallaxModel
