"""BitNet b1.58 (Ma et al., 2024): a transformer whose attention projections, and nothing else, are quantised."""

from fla.layers.bitattn import BitAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["BitNetBlock", "BitNetConfig", "BitNetForCausalLM", "BitNetModel"]


class BitNetConfig(DecoderConfig):
    """Configures the BitNet model. `BitAttention` describes the mixer's fields."""

    model_type = "bitnet"
    lacks = ("attn",)

    num_heads: int = 32
    num_kv_heads: int | None = None
    window_size: int | None = None
    rope_theta: float = 10000.0
    elementwise_affine: bool = True


class BitNetBlock(Block):
    """A block whose mixer is `BitAttention`."""

    def build_mixer(self, config: BitNetConfig, layer_idx: int) -> BitAttention:
        return config.build(BitAttention, layer_idx)


class BitNetModel(Decoder):
    """The BitNet decoder, which returns hidden states."""

    config_class = BitNetConfig
    block_class = BitNetBlock


@register
class BitNetForCausalLM(CausalLM):
    """The BitNet decoder with a language-model head."""

    model_class = BitNetModel
