"""LightNet: the standard decoder with `LightNetAttention` as its mixer."""

import warnings
from typing import Any

from fla.layers.base.mixer import Mixer
from fla.layers.lightnet import LightNetAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["LightNetBlock", "LightNetConfig", "LightNetForCausalLM", "LightNetModel"]


class LightNetConfig(DecoderConfig):
    model_type = "lightnet"
    field_order = """
        hidden_size num_hidden_layers attn_mode num_heads expand_ratio use_short_conv conv_size hidden_ratio
        intermediate_size hidden_act max_position_embeddings gate_low_rank_dim elementwise_affine norm_eps attn
        use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm fuse_swiglu
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """

    attn_mode: str = "chunk"
    num_heads: int | None = None
    expand_ratio: int | None = 128
    use_short_conv: bool = False
    conv_size: int = 4
    gate_low_rank_dim: int = 128
    elementwise_affine: bool = True


class LightNetBlock(Block):
    def build_mixer(self, config: LightNetConfig, layer_idx: int) -> LightNetAttention:
        return config.build(LightNetAttention, layer_idx)

    def build_attention(self, config: LightNetConfig, entry: dict[str, Any]) -> Mixer:
        if entry["rope_theta"] != 10000:
            warnings.warn("`rope_theta` is ignored: LightNet's checkpoints were trained with 10000", stacklevel=1)
        return super().build_attention(config, entry | {"rope_theta": 10000.0})


class LightNetModel(Decoder):
    config_class = LightNetConfig
    block_class = LightNetBlock


@register
class LightNetForCausalLM(CausalLM):
    model_class = LightNetModel
