"""Mamba-3 (Lahoti et al., 2026): a stack of `Mamba3` mixers, with no MLP."""

from fla.layers.mamba3 import Mamba3
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.mamba import Backbone, BackboneBlock, HeadsConfig

__all__ = ["Mamba3Block", "Mamba3Config", "Mamba3ForCausalLM", "Mamba3Model"]


class Mamba3Config(HeadsConfig):
    """Configures the Mamba-3 model. `Mamba3` describes the mixer's fields."""

    model_type = "mamba3"

    rope_fraction: float = 0.5
    A_floor: float = 1e-4
    is_outproj_norm: bool = False
    is_mimo: bool = False
    mimo_rank: int = 4


class Mamba3Block(BackboneBlock):
    """A block whose mixer is `Mamba3`."""

    def build_mixer(self, config: Mamba3Config, layer_idx: int) -> Mamba3:
        return config.build(Mamba3, layer_idx)


class Mamba3Model(Backbone):
    """The Mamba-3 decoder, which returns hidden states."""

    config_class = Mamba3Config
    block_class = Mamba3Block


@register
class Mamba3ForCausalLM(CausalLM):
    """The Mamba-3 decoder with a language-model head."""

    model_class = Mamba3Model
