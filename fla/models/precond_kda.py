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
    """Configures the preconditioned KDA model. `PrecondKDA` describes the mixer's fields."""

    model_type = "precond_kda"

    a_log_init_lower: float = 1


class PrecondKDABlock(Block):
    """A block whose mixer is `PrecondKDA`."""

    def build_mixer(self, config: PrecondKDAConfig, layer_idx: int) -> PrecondKDA:
        rates = ("A_log_atk",) if config.safe_gate else ("A_log_atk", "A_log")
        starts = dict.fromkeys(rates, partial(init.decay_rate, low=config.a_log_init_lower))
        return init.starts_as(config.build(PrecondKDA, layer_idx), dt_bias=init.step_bias, **starts)


class PrecondKDAModel(Decoder):
    """The preconditioned KDA decoder, which returns hidden states."""

    config_class = PrecondKDAConfig
    block_class = PrecondKDABlock


@register
class PrecondKDAForCausalLM(CausalLM):
    """The preconditioned KDA decoder with a language-model head."""

    model_class = PrecondKDAModel
    trains_without_logits = True
