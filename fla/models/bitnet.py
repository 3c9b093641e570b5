"""BitNet b1.58 (Ma et al., 2024): a transformer whose attention projections, and nothing else, are quantised."""

from fla.layers.bitattn import BitAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import CACHE_FIRST, Decoder

__all__ = ["BitNetBlock", "BitNetConfig", "BitNetForCausalLM", "BitNetModel"]


class BitNetConfig(DecoderConfig):
    model_type = "bitnet"
    lacks = ("attn",)
    field_order = """
        hidden_size num_hidden_layers num_heads num_kv_heads window_size rope_theta max_position_embeddings hidden_ratio
        intermediate_size hidden_act initializer_range elementwise_affine norm_eps use_cache pad_token_id bos_token_id
        eos_token_id tie_word_embeddings fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp
        vocab_size attnres_block_size
    """

    num_heads: int = 32
    num_kv_heads: int | None = None
    window_size: int | None = None
    rope_theta: float = 10000.0
    elementwise_affine: bool = True


class BitNetBlock(Block):
    def build_mixer(self, config: BitNetConfig, layer_idx: int) -> BitAttention:
        return config.build(BitAttention, layer_idx)


class BitNetModel(Decoder):
    config_class = BitNetConfig
    block_class = BitNetBlock
    forward_order = CACHE_FIRST


@register
class BitNetForCausalLM(CausalLM):
    model_class = BitNetModel
    forward_order = CACHE_FIRST
