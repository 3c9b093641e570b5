"""Raven: the standard decoder with `Raven` as its mixer."""

from fla.layers.raven import Raven
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["RavenBlock", "RavenConfig", "RavenForCausalLM", "RavenModel"]


class RavenConfig(DecoderConfig):
    model_type = "raven"
    field_order = """
        hidden_size gate_logit_normalizer hidden_ratio intermediate_size num_hidden_layers num_heads num_kv_heads
        num_slots expand_k expand_v feature_map use_output_gate max_position_embeddings hidden_act decay_type topk
        bias_rmm add_gumbel_noise router_score router_type use_rope rope_theta elementwise_affine norm_eps attn
        use_cache pad_token_id bos_token_id eos_token_id initializer_range tie_word_embeddings fuse_norm fuse_swiglu
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """

    gate_logit_normalizer: float = 8
    num_heads: int = 4
    num_kv_heads: int | None = None
    num_slots: int | None = 64
    expand_k: float = 1
    expand_v: float = 1
    feature_map: str = "swish"
    use_output_gate: bool = False
    decay_type: str = "Mamba2"
    topk: int = 32
    bias_rmm: bool = False
    add_gumbel_noise: bool = True
    router_score: str = "sigmoid"
    router_type: str = "lin"
    use_rope: bool = False
    rope_theta: float = 10000.0
    elementwise_affine: bool = True


class RavenBlock(Block):
    def build_mixer(self, config: RavenConfig, layer_idx: int) -> Raven:
        return config.build(Raven, layer_idx, gate_fn=config.hidden_act)


class RavenModel(Decoder):
    config_class = RavenConfig
    block_class = RavenBlock


@register
class RavenForCausalLM(CausalLM):
    model_class = RavenModel
