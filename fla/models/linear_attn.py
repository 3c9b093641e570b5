"""Linear attention: the standard decoder with `LinearAttention` as its mixer."""

from fla.layers.linear_attn import LinearAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["LinearAttentionBlock", "LinearAttentionConfig", "LinearAttentionForCausalLM", "LinearAttentionModel"]


class LinearAttentionConfig(DecoderConfig):
    model_type = "linear_attn"
    field_order = """
        attn_mode hidden_size expand_k expand_v hidden_ratio intermediate_size num_hidden_layers num_heads num_kv_heads
        feature_map tie_feature_map_qk norm_q norm_k norm_feature_map hidden_act max_position_embeddings
        elementwise_affine norm_eps attn use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings
        initializer_range fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size
        attnres_block_size
    """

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
    def build_mixer(self, config: LinearAttentionConfig, layer_idx: int) -> LinearAttention:
        return config.build(LinearAttention, layer_idx, do_feature_map_norm=config.norm_feature_map)


class LinearAttentionModel(Decoder):
    config_class = LinearAttentionConfig
    block_class = LinearAttentionBlock


@register
class LinearAttentionForCausalLM(CausalLM):
    model_class = LinearAttentionModel
