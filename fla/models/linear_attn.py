"""Linear attention: the standard decoder with `LinearAttention` as its mixer."""

from fla.layers.linear_attn import LinearAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["LinearAttentionBlock", "LinearAttentionConfig", "LinearAttentionForCausalLM", "LinearAttentionModel"]


class LinearAttentionConfig(DecoderConfig):
    """Configures the linear attention model. `LinearAttention` describes the mixer's fields.

    `norm_feature_map` is its `do_feature_map_norm`.
    """

    model_type = "linear_attn"

    attn_mode: str = "fused_chunk"
    expand_k: float = 1.0
    expand_v: float = 1.0
    num_heads: int = 4
    num_kv_heads: int | None = None
    feature_map: str = "elementwise_product"
    tie_feature_map_qk: bool = False
    norm_q: bool = False
    norm_k: bool = False
    norm_feature_map: bool = False
    elementwise_affine: bool = True


class LinearAttentionBlock(Block):
    """A block whose mixer is `LinearAttention`."""

    def build_mixer(self, config: LinearAttentionConfig, layer_idx: int) -> LinearAttention:
        return config.build(LinearAttention, layer_idx, do_feature_map_norm=config.norm_feature_map)


class LinearAttentionModel(Decoder):
    """The linear attention decoder, which returns hidden states."""

    config_class = LinearAttentionConfig
    block_class = LinearAttentionBlock


@register
class LinearAttentionForCausalLM(CausalLM):
    """The linear attention decoder with a language-model head."""

    model_class = LinearAttentionModel
