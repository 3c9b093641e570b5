"""The standard decoder with softmax attention in every layer, as in Llama."""

from fla.layers.attn import Attention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import CACHE_FIRST, Decoder

__all__ = ["TransformerBlock", "TransformerConfig", "TransformerForCausalLM", "TransformerModel"]


class AttentionConfig(DecoderConfig):
    lacks = ("attn",)

    num_heads: int = 32
    num_kv_heads: int | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    window_size: int | None = None
    rope_theta: float = 10000.0


class TransformerConfig(AttentionConfig):
    model_type = "transformer"
    field_order = """
        hidden_size num_hidden_layers num_heads num_kv_heads qkv_bias qk_norm window_size rope_theta
        max_position_embeddings hidden_ratio intermediate_size hidden_act initializer_range elementwise_affine norm_eps
        use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings fuse_norm fuse_swiglu fuse_cross_entropy
        fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """

    elementwise_affine: bool = True


class TransformerBlock(Block):
    def build_mixer(self, config: TransformerConfig, layer_idx: int) -> Attention:
        return config.build(Attention, layer_idx)


class TransformerModel(Decoder):
    config_class = TransformerConfig
    block_class = TransformerBlock
    forward_order = CACHE_FIRST


@register
class TransformerForCausalLM(CausalLM):
    model_class = TransformerModel
    forward_order = CACHE_FIRST
