"""Cyclic flow attention: the standard decoder with `CyclicFlowAttention` as its mixer."""

from fla.layers.cyfa import CyclicFlowAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = [
    "CyclicFlowAttentionBlock",
    "CyclicFlowAttentionConfig",
    "CyclicFlowAttentionForCausalLM",
    "CyclicFlowAttentionModel",
]


class CyclicFlowAttentionConfig(DecoderConfig):
    model_type = "cyclic_flow_attention"
    lacks = ("attn", "attnres_block_size")
    field_order = """
        attn_mode hidden_size expand_k expand_v use_short_conv conv_size conv_bias head_dim num_heads num_slots
        checkpoint_level max_position_embeddings hidden_ratio intermediate_size hidden_act num_hidden_layers norm_eps
        use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm fuse_swiglu
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size
    """

    attn_mode: str = "chunk"
    expand_k: float = 1.0
    expand_v: float = 1.0
    use_short_conv: bool = True
    conv_size: int = 4
    conv_bias: bool = False
    head_dim: int = 256
    num_heads: int = 8
    num_slots: int = 128
    checkpoint_level: int = 0
    pad_token_id: int | None = 2


class CyclicFlowAttentionBlock(Block):
    def build_mixer(self, config: CyclicFlowAttentionConfig, layer_idx: int) -> CyclicFlowAttention:
        return config.build(CyclicFlowAttention, layer_idx)


class CyclicFlowAttentionModel(Decoder):
    config_class = CyclicFlowAttentionConfig
    block_class = CyclicFlowAttentionBlock


@register
class CyclicFlowAttentionForCausalLM(CausalLM):
    model_class = CyclicFlowAttentionModel
