"""Raven: the standard decoder with `Raven` as its mixer."""

from fla.layers.raven import Raven
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["RavenBlock", "RavenConfig", "RavenForCausalLM", "RavenModel"]


class RavenConfig(DecoderConfig):
    """Configures the Raven model. `Raven` describes the mixer's fields."""

    model_type = "raven"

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
    """A block whose mixer is `Raven`."""

    def build_mixer(self, config: RavenConfig, layer_idx: int) -> Raven:
        return config.build(Raven, layer_idx, gate_fn=config.hidden_act)


class RavenModel(Decoder):
    """The Raven decoder, which returns hidden states."""

    config_class = RavenConfig
    block_class = RavenBlock


@register
class RavenForCausalLM(CausalLM):
    """The Raven decoder with a language-model head."""

    model_class = RavenModel
