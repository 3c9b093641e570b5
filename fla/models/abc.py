"""ABC: the standard decoder with `ABCAttention` as its mixer."""

from typing import Any

from fla.layers.abc import ABCAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["ABCBlock", "ABCConfig", "ABCForCausalLM", "ABCModel"]


class SlotConfig(DecoderConfig):
    """Takes `exapnd_k` and `exapnd_v` for `expand_k` and `expand_v`, which win, and which alone are saved."""

    expand_k: float = 1
    expand_v: float = 1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for side in "kv":
            setattr(self, f"expand_{side}", kwargs.get(f"expand_{side}", vars(self).pop(f"exapnd_{side}")))


class ABCConfig(SlotConfig):
    model_type = "abc"
    field_order = """
        hidden_size gate_low_rank_dim clamp_min clamp_max hidden_ratio intermediate_size num_hidden_layers num_heads
        num_slots use_short_conv conv_size exapnd_k exapnd_v hidden_act max_position_embeddings elementwise_affine
        norm_eps use_rope attn use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range
        fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """

    gate_low_rank_dim: int = 16  # has no effect
    clamp_min: float | None = -32
    clamp_max: float | None = 32
    num_heads: int = 4
    num_slots: int | None = 64
    use_short_conv: bool = False
    conv_size: int = 4
    exapnd_k: float = 0.5
    exapnd_v: float = 1
    elementwise_affine: bool = True
    use_rope: bool = True
    expand_k: float = exapnd_k


class ABCBlock(Block):
    def build_mixer(self, config: ABCConfig, layer_idx: int) -> ABCAttention:
        return config.build(ABCAttention, layer_idx)


class ABCModel(Decoder):
    config_class = ABCConfig
    block_class = ABCBlock


@register
class ABCForCausalLM(CausalLM):
    model_class = ABCModel
