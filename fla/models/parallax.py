"""The standard decoder with Parallax attention."""

from fla.layers.parallax import Parallax
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.decoder import CACHE_FIRST, Decoder
from fla.models.transformer import AttentionConfig

__all__ = ["ParallaxBlock", "ParallaxConfig", "ParallaxForCausalLM", "ParallaxModel"]


class ParallaxConfig(AttentionConfig):
    model_type = "parallax"
    field_order = """
        hidden_size num_hidden_layers num_heads num_kv_heads qkv_bias qk_norm window_size rope_theta
        max_position_embeddings hidden_ratio intermediate_size hidden_act initializer_range norm_eps use_cache
        pad_token_id bos_token_id eos_token_id tie_word_embeddings fuse_norm fuse_swiglu fuse_cross_entropy
        fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """

    max_position_embeddings: int | None = None


class ParallaxBlock(Block):
    def build_mixer(self, config: ParallaxConfig, layer_idx: int) -> Parallax:
        return config.build(Parallax, layer_idx)


class ParallaxModel(Decoder):
    config_class = ParallaxConfig
    block_class = ParallaxBlock
    forward_order = CACHE_FIRST


@register
class ParallaxForCausalLM(CausalLM):
    model_class = ParallaxModel
    forward_order = CACHE_FIRST
