"""The standard decoder with softmax attention in every layer, as in Llama."""

from fla.layers.attn import Attention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["TransformerBlock", "TransformerConfig", "TransformerForCausalLM", "TransformerModel"]


class AttentionConfig(DecoderConfig):
    """The fields of the models whose every layer has rotary softmax attention."""

    lacks = ("attn",)

    num_heads: int = 32
    num_kv_heads: int | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    window_size: int | None = None
    rope_theta: float = 10000.0


class TransformerConfig(AttentionConfig):
    """Configures the transformer model. `Attention` describes the mixer's fields."""

    model_type = "transformer"

    elementwise_affine: bool = True


class TransformerBlock(Block):
    """A block whose mixer is `Attention`."""

    def build_mixer(self, config: TransformerConfig, layer_idx: int) -> Attention:
        return config.build(Attention, layer_idx)


class TransformerModel(Decoder):
    """The transformer decoder, which returns hidden states."""

    config_class = TransformerConfig
    block_class = TransformerBlock


@register
class TransformerForCausalLM(CausalLM):
    """The transformer decoder with a language-model head."""

    model_class = TransformerModel
