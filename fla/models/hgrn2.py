"""HGRN2: the standard decoder with `HGRN2Attention` as its mixer."""

from fla.layers.hgrn2 import HGRN2Attention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.hgrn import FlooredDecoder

__all__ = ["HGRN2Block", "HGRN2Config", "HGRN2ForCausalLM", "HGRN2Model"]


class HGRN2Config(DecoderConfig):
    model_type = "hgrn2"
    field_order = """
        hidden_size num_hidden_layers attn_mode num_heads expand_ratio use_short_conv conv_size use_lower_bound
        hidden_ratio intermediate_size hidden_act max_position_embeddings elementwise_affine norm_eps attn use_cache
        pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm fuse_swiglu
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """

    attn_mode: str = "chunk"
    num_heads: int | None = None
    expand_ratio: int | None = 128
    use_short_conv: bool = False
    conv_size: int = 4
    use_lower_bound: bool = True
    elementwise_affine: bool = True


class HGRN2Block(Block):
    def build_mixer(self, config: HGRN2Config, layer_idx: int) -> HGRN2Attention:
        return config.build(HGRN2Attention, layer_idx)


class HGRN2Model(FlooredDecoder):
    config_class = HGRN2Config
    block_class = HGRN2Block


@register
class HGRN2ForCausalLM(CausalLM):
    model_class = HGRN2Model
