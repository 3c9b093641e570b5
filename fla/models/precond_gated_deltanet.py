"""Preconditioned Gated DeltaNet: the standard decoder with `PrecondGatedDeltaNet` as its mixer."""

from functools import partial

from fla.layers.precond_gated_deltanet import PrecondGatedDeltaNet
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder
from fla.modules import init

__all__ = [
    "PrecondGatedDeltaNetBlock",
    "PrecondGatedDeltaNetConfig",
    "PrecondGatedDeltaNetForCausalLM",
    "PrecondGatedDeltaNetModel",
]


class PreconditionedConfig(DecoderConfig):
    """The preconditioner's fields. `a_log_init_lower` is the smallest initial decay rate."""

    lacks = ("attnres_block_size",)

    squash_x: float = 1.5
    squash_eps: float = 1e-6
    log_atk_scale_init: float = -0.2
    a_log_init_lower: float = 0

    def check(self) -> None:
        super().check()
        if not 0 <= self.a_log_init_lower <= 16:
            raise ValueError(f"`a_log_init_lower` is a decay rate from 0 to 16, got {self.a_log_init_lower}")


class PrecondGatedDeltaNetConfig(PreconditionedConfig):
    """Configures the preconditioned Gated DeltaNet model. `PrecondGatedDeltaNet` describes the mixer's fields."""

    model_type = "precond_gated_deltanet"

    attn_mode: str = "chunk"
    expand_v: float = 2.0
    use_gate: bool = True
    use_short_conv: bool = True
    allow_neg_eigval: bool = False
    conv_size: int = 4
    head_dim: int = 256
    num_heads: int = 6
    num_v_heads: int | None = None
    num_hidden_layers: int = 21


class PrecondGatedDeltaNetBlock(Block):
    """A block whose mixer is `PrecondGatedDeltaNet`."""

    def build_mixer(self, config: PrecondGatedDeltaNetConfig, layer_idx: int) -> PrecondGatedDeltaNet:
        rate = partial(init.decay_rate, low=config.a_log_init_lower)
        return init.starts_as(config.build(PrecondGatedDeltaNet, layer_idx), A_log=rate, A_log_atk=rate)


class PrecondGatedDeltaNetModel(Decoder):
    """The preconditioned Gated DeltaNet decoder, which returns hidden states."""

    config_class = PrecondGatedDeltaNetConfig
    block_class = PrecondGatedDeltaNetBlock


@register
class PrecondGatedDeltaNetForCausalLM(CausalLM):
    """The preconditioned Gated DeltaNet decoder with a language-model head."""

    model_class = PrecondGatedDeltaNetModel
