"""The standard decoder with Wall attention."""

from fla.layers.wall_attn import WallAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["WallTransformerBlock", "WallTransformerConfig", "WallTransformerForCausalLM", "WallTransformerModel"]


class WallTransformerConfig(DecoderConfig):
    """Configures the Wall attention model. `WallAttention` describes the mixer's fields."""

    model_type = "wall_transformer"
    lacks = ("attn",)

    num_heads: int = 32
    num_kv_heads: int | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    window_size: int | None = None
    use_output_gate: bool = False
    use_scalar_gate: bool = False
    gate_init_bias: float = 8.0
    elementwise_affine: bool = True


class WallTransformerBlock(Block):
    """A block whose mixer is `WallAttention`."""

    def build_mixer(self, config: WallTransformerConfig, layer_idx: int) -> WallAttention:
        return config.build(WallAttention, layer_idx)


class WallTransformerModel(Decoder):
    """The Wall attention decoder, which returns hidden states."""

    config_class = WallTransformerConfig
    block_class = WallTransformerBlock


@register
class WallTransformerForCausalLM(CausalLM):
    """The Wall attention decoder with a language-model head."""

    model_class = WallTransformerModel
