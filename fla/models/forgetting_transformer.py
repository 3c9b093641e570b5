"""The Forgetting Transformer (Lin, Nikishin, He and Courville, 2025)."""

from fla.layers.base.linear import warn_ignored
from fla.layers.forgetting_attn import ForgettingAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = [
    "ForgettingTransformerBlock",
    "ForgettingTransformerConfig",
    "ForgettingTransformerForCausalLM",
    "ForgettingTransformerModel",
]


class ForgettingTransformerConfig(DecoderConfig):
    """Configures the Forgetting Transformer model. `ForgettingAttention` describes the mixer's fields."""

    model_type = "forgetting_transformer"
    lacks = ("attn",)

    num_heads: int = 32
    num_kv_heads: int | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    window_size: int | None = None
    use_output_gate: bool = False
    elementwise_affine: bool = True


class ForgettingTransformerBlock(Block):
    """A block whose mixer is `ForgettingAttention`."""

    def build_mixer(self, config: ForgettingTransformerConfig, layer_idx: int) -> ForgettingAttention:
        if layer_idx == 0:
            warn_ignored(config, window_size=None)
        return config.build(ForgettingAttention, layer_idx, window_size=None)


class ForgettingTransformerModel(Decoder):
    """The Forgetting Transformer decoder, which returns hidden states."""

    config_class = ForgettingTransformerConfig
    block_class = ForgettingTransformerBlock


@register
class ForgettingTransformerForCausalLM(CausalLM):
    """The Forgetting Transformer decoder with a language-model head."""

    model_class = ForgettingTransformerModel
