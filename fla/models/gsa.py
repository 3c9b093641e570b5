"""GSA: the standard decoder with `GatedSlotAttention` as its mixer."""

from fla.layers.base.linear import warn_ignored
from fla.layers.gsa import GatedSlotAttention
from fla.models.abc import SlotConfig
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.decoder import Decoder

__all__ = ["GSABlock", "GSAConfig", "GSAForCausalLM", "GSAModel"]


class GSAConfig(SlotConfig):
    """Configures the GSA model. `GatedSlotAttention` describes the mixer's fields.

    `clamp_min` and `clamp_max` are ignored.
    """

    model_type = "gsa"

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
    output_norm_eps: float | None = None


class GSABlock(Block):
    """A block whose mixer is `GatedSlotAttention`."""

    def build_mixer(self, config: GSAConfig, layer_idx: int) -> GatedSlotAttention:
        warn_ignored(config, clamp_min=None, clamp_max=None)
        return config.build(GatedSlotAttention, layer_idx)


class GSAModel(Decoder):
    """The GSA decoder, which returns hidden states."""

    config_class = GSAConfig
    block_class = GSABlock


@register
class GSAForCausalLM(CausalLM):
    """The GSA decoder with a language-model head."""

    model_class = GSAModel
