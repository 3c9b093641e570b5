"""The Forgetting Transformer (Lin, Nikishin, He and Courville, 2025)."""

from fla.layers.base.linear import warn_ignored
from fla.layers.forgetting_attn import ForgettingAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import CACHE_FIRST, Decoder

__all__ = [
    "ForgettingTransformerBlock",
    "ForgettingTransformerConfig",
    "ForgettingTransformerForCausalLM",
    "ForgettingTransformerModel",
]


class ForgettingTransformerConfig(DecoderConfig):
    model_type = "forgetting_transformer"
    lacks = ("attn",)
    field_order = """
        hidden_size num_hidden_layers num_heads num_kv_heads qkv_bias qk_norm window_size use_output_gate hidden_ratio
        intermediate_size hidden_act initializer_range elementwise_affine norm_eps use_cache pad_token_id bos_token_id
        eos_token_id tie_word_embeddings fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp
        vocab_size attnres_block_size
    """

    num_heads: int = 32
    num_kv_heads: int | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    window_size: int | None = None
    use_output_gate: bool = False
    elementwise_affine: bool = True


class ForgettingTransformerBlock(Block):
    def build_mixer(self, config: ForgettingTransformerConfig, layer_idx: int) -> ForgettingAttention:
        if layer_idx == 0:
            warn_ignored(config, window_size=None)
        return config.build(ForgettingAttention, layer_idx, window_size=None)


class ForgettingTransformerModel(Decoder):
    config_class = ForgettingTransformerConfig
    block_class = ForgettingTransformerBlock
    forward_order = CACHE_FIRST


@register
class ForgettingTransformerForCausalLM(CausalLM):
    model_class = ForgettingTransformerModel
    forward_order = CACHE_FIRST
