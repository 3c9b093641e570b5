"""The standard decoder with PaTH attention (Yang et al., 2025)."""

from fla.layers.path_attn import PaTHAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["PaTHAttentionBlock", "PaTHAttentionConfig", "PaTHAttentionForCausalLM", "PaTHAttentionModel"]


class PaTHAttentionConfig(DecoderConfig):
    """Configures the PaTH model. `PaTHAttention` describes the mixer's fields."""

    model_type = "path_attn"
    lacks = ("attn",)

    num_heads: int = 32
    num_kv_heads: int | None = None
    elementwise_affine: bool = True
    use_forget_gate: bool = False
    use_w_shortconv: bool = True
    use_low_rank_w: bool = True


class PaTHAttentionBlock(Block):
    """A block whose mixer is `PaTHAttention`."""

    def build_mixer(self, config: PaTHAttentionConfig, layer_idx: int) -> PaTHAttention:
        return config.build(PaTHAttention, layer_idx)


class PaTHAttentionModel(Decoder):
    """The PaTH decoder, which returns hidden states."""

    config_class = PaTHAttentionConfig
    block_class = PaTHAttentionBlock


@register
class PaTHAttentionForCausalLM(CausalLM):
    """The PaTH decoder with a language-model head."""

    model_class = PaTHAttentionModel
