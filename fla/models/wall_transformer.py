"""The standard decoder with Wall attention."""

from fla.layers.wall_attn import WallAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import CACHE_FIRST, Decoder

__all__ = ["WallTransformerBlock", "WallTransformerConfig", "WallTransformerForCausalLM", "WallTransformerModel"]


class WallTransformerConfig(DecoderConfig):
    model_type = "wall_transformer"
    lacks = ("attn",)
    field_order = """
        hidden_size num_hidden_layers num_heads num_kv_heads qkv_bias qk_norm window_size use_output_gate
        use_scalar_gate gate_init_bias hidden_ratio intermediate_size hidden_act initializer_range elementwise_affine
        norm_eps use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings fuse_norm fuse_swiglu
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """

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
    def build_mixer(self, config: WallTransformerConfig, layer_idx: int) -> WallAttention:
        return config.build(WallAttention, layer_idx)


class WallTransformerModel(Decoder):
    config_class = WallTransformerConfig
    block_class = WallTransformerBlock
    forward_order = CACHE_FIRST


@register
class WallTransformerForCausalLM(CausalLM):
    model_class = WallTransformerModel
    forward_order = CACHE_FIRST
