"""The standard decoder with PaTH attention (Yang et al., 2025)."""

from fla.layers.path_attn import PaTHAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import CACHE_FIRST, Decoder

__all__ = ["PaTHAttentionBlock", "PaTHAttentionConfig", "PaTHAttentionForCausalLM", "PaTHAttentionModel"]


class PaTHAttentionConfig(DecoderConfig):
    model_type = "path_attn"
    lacks = ("attn",)
    field_order = """
        hidden_size num_hidden_layers num_heads num_kv_heads hidden_ratio intermediate_size hidden_act initializer_range
        elementwise_affine norm_eps use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings fuse_norm
        fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size use_forget_gate use_w_shortconv
        use_low_rank_w attnres_block_size
    """

    num_heads: int = 32
    num_kv_heads: int | None = None
    elementwise_affine: bool = True
    use_forget_gate: bool = False
    use_w_shortconv: bool = True
    use_low_rank_w: bool = True


class PaTHAttentionBlock(Block):
    def build_mixer(self, config: PaTHAttentionConfig, layer_idx: int) -> PaTHAttention:
        return config.build(PaTHAttention, layer_idx)


class PaTHAttentionModel(Decoder):
    config_class = PaTHAttentionConfig
    block_class = PaTHAttentionBlock
    forward_order = CACHE_FIRST


@register
class PaTHAttentionForCausalLM(CausalLM):
    model_class = PaTHAttentionModel
    forward_order = CACHE_FIRST
