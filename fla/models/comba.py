"""Comba: the standard decoder with `Comba` as its mixer."""

from fla.layers.base.linear import warn_ignored
from fla.layers.comba import Comba
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["CombaBlock", "CombaConfig", "CombaForCausalLM", "CombaModel"]


class CombaConfig(DecoderConfig):
    """Configures the Comba model. `Comba` describes the mixer's fields."""

    model_type = "comba"

    attn_mode: str = "chunk"
    conv_size: int = 4
    head_dim: int = 256
    num_heads: int = 6
    num_v_heads: int | None = None
    expand_v: float = 2.0
    use_output_gate: bool = True
    use_short_conv: bool = True
    use_output_correction: bool = True
    use_inner_decay: bool = True
    correction_factor: float = 1.0
    num_hidden_layers: int = 21


class CombaBlock(Block):
    """A block whose mixer is `Comba`."""

    def build_mixer(self, config: CombaConfig, layer_idx: int) -> Comba:
        warn_ignored(config, use_output_correction=True, use_inner_decay=True)
        return config.build(Comba, layer_idx, omit=("use_output_correction", "use_inner_decay"))


class CombaModel(Decoder):
    """The Comba decoder, which returns hidden states."""

    config_class = CombaConfig
    block_class = CombaBlock


@register
class CombaForCausalLM(CausalLM):
    """The Comba decoder with a language-model head."""

    model_class = CombaModel
