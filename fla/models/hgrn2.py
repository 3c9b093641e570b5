"""HGRN2: the standard decoder with `HGRN2Attention` as its mixer."""

from fla.layers.hgrn2 import HGRN2Attention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.hgrn import FlooredDecoder

__all__ = ["HGRN2Block", "HGRN2Config", "HGRN2ForCausalLM", "HGRN2Model"]


class HGRN2Config(DecoderConfig):
    """Configures the HGRN2 model. `HGRN2Attention` describes the mixer's fields.

    With `use_lower_bound`, each channel's forget gate has a learned floor that rises with depth.
    """

    model_type = "hgrn2"

    attn_mode: str = "chunk"
    num_heads: int | None = None
    expand_ratio: int | None = 128
    use_short_conv: bool = False
    conv_size: int = 4
    use_lower_bound: bool = True
    elementwise_affine: bool = True
    output_norm_eps: float | None = None


class HGRN2Block(Block):
    """A block whose mixer is `HGRN2Attention`."""

    def build_mixer(self, config: HGRN2Config, layer_idx: int) -> HGRN2Attention:
        return config.build(HGRN2Attention, layer_idx)


class HGRN2Model(FlooredDecoder):
    """The HGRN2 decoder, which returns hidden states."""

    config_class = HGRN2Config
    block_class = HGRN2Block


@register
class HGRN2ForCausalLM(CausalLM):
    """The HGRN2 decoder with a language-model head."""

    model_class = HGRN2Model
