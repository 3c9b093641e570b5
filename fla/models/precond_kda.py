"""Preconditioned KDA: the standard decoder with `PrecondKDA` as its mixer."""

from functools import partial

from fla.layers.precond_kda import PrecondKDA
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.decoder import Decoder
from fla.models.kda import BoundedGateConfig
from fla.models.precond_gated_deltanet import PreconditionedConfig
from fla.modules import init

__all__ = ["PrecondKDABlock", "PrecondKDAConfig", "PrecondKDAForCausalLM", "PrecondKDAModel"]


class PrecondKDAConfig(PreconditionedConfig, BoundedGateConfig):
    model_type = "precond_kda"
    field_order = """
        attn_mode hidden_size expand_v use_short_conv allow_neg_eigval safe_gate lower_bound conv_size head_dim
        num_heads num_v_heads max_position_embeddings hidden_ratio intermediate_size hidden_act num_hidden_layers
        norm_eps attn use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm
        fuse_swiglu fuse_cross_entropy use_l2warp vocab_size squash_x squash_eps log_atk_scale_init a_log_init_lower
    """

    a_log_init_lower: float = 1


class PrecondKDABlock(Block):
    def build_mixer(self, config: PrecondKDAConfig, layer_idx: int) -> PrecondKDA:
        rates = ("A_log_atk",) if config.safe_gate else ("A_log_atk", "A_log")
        starts = dict.fromkeys(rates, partial(init.decay_rate, low=config.a_log_init_lower))
        return init.starts_as(config.build(PrecondKDA, layer_idx), dt_bias=init.step_bias, **starts)


class PrecondKDAModel(Decoder):
    config_class = PrecondKDAConfig
    block_class = PrecondKDABlock


@register
class PrecondKDAForCausalLM(CausalLM):
    model_class = PrecondKDAModel
    trains_without_logits = True
