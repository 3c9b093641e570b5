"""GSA: the standard decoder with `GatedSlotAttention` as its mixer."""

from fla.layers.base.linear import warn_ignored
from fla.layers.gsa import GatedSlotAttention
from fla.models.abc import SlotConfig
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.decoder import Decoder

__all__ = ["GSABlock", "GSAConfig", "GSAForCausalLM", "GSAModel"]


class GSAConfig(SlotConfig):
    model_type = "gsa"
    field_order = """
        hidden_size gate_logit_normalizer clamp_min clamp_max hidden_ratio intermediate_size num_hidden_layers num_heads
        num_kv_heads num_slots use_short_conv conv_size exapnd_k exapnd_v feature_map use_output_gate use_norm
        max_position_embeddings hidden_act elementwise_affine norm_eps attn use_cache pad_token_id bos_token_id
        eos_token_id initializer_range tie_word_embeddings fuse_norm fuse_swiglu fuse_cross_entropy
        fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """

    gate_logit_normalizer: float = 8
    clamp_min: float | None = None
    clamp_max: float | None = None
    num_heads: int = 4
    num_kv_heads: int | None = None
    num_slots: int | None = 64
    use_short_conv: bool = False
    conv_size: int = 4
    exapnd_k: float = 1
    exapnd_v: float = 1
    feature_map: str = "swish"
    use_output_gate: bool = False
    use_norm: bool = True
    elementwise_affine: bool = True


class GSABlock(Block):
    def build_mixer(self, config: GSAConfig, layer_idx: int) -> GatedSlotAttention:
        warn_ignored(config, clamp_min=None, clamp_max=None)
        return config.build(GatedSlotAttention, layer_idx)


class GSAModel(Decoder):
    config_class = GSAConfig
    block_class = GSABlock


@register
class GSAForCausalLM(CausalLM):
    model_class = GSAModel
