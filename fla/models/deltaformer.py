"""DeltaFormer (Zhong, Xu, Ao and Shi, 2025)."""

from typing import Any

from fla.layers.base.linear import warn_ignored
from fla.layers.deltaformer import DeltaFormerAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["DeltaFormerBlock", "DeltaFormerConfig", "DeltaFormerForCausalLM", "DeltaFormerModel"]


class DeltaFormerConfig(DecoderConfig):
    model_type = "deltaformer"
    field_order = """
        hidden_size hidden_ratio intermediate_size num_hidden_layers num_heads num_kv_heads attn_mode hidden_act
        max_position_embeddings elementwise_affine norm_eps qkv_bias qk_norm rope_theta rope_max_position_embeddings
        attn use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm
        fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size output_attentions
        output_hidden_states attnres_block_size
    """

    num_heads: int = 8
    num_kv_heads: int | None = None
    attn_mode: str = "chunk"
    elementwise_affine: bool = True
    qkv_bias: bool = False
    qk_norm: bool = False
    rope_theta: float = 10000.0
    rope_max_position_embeddings: int | None = None
    use_cache: bool = False
    output_attentions: bool = False
    output_hidden_states: bool = False

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "output_attentions":  # the field hides transformers' property, whose own attribute is what is saved
            self._output_attentions = self.output_attentions

    def attention_at(self, layer_idx: int) -> None:
        return None


class DeltaFormerBlock(Block):
    def build_mixer(self, config: DeltaFormerConfig, layer_idx: int) -> DeltaFormerAttention:
        if layer_idx == 0:
            warn_ignored(config, attn=None)
        return config.build(DeltaFormerAttention, layer_idx)


class DeltaFormerModel(Decoder):
    config_class = DeltaFormerConfig
    block_class = DeltaFormerBlock


@register
class DeltaFormerForCausalLM(CausalLM):
    model_class = DeltaFormerModel
    forward_order = """
        input_ids attention_mask inputs_embeds past_key_values use_cache output_attentions output_hidden_states
        return_dict labels
    """
