"""Mamba (Gu and Dao, 2023): a stack of `Mamba` mixers, with no MLP."""

from fla.layers.mamba import Mamba, step_rank
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.mamba import Backbone, BackboneBlock, BackboneConfig

__all__ = ["MambaBlock", "MambaConfig", "MambaForCausalLM", "MambaModel"]


class MambaConfig(BackboneConfig):
    """Configures the Mamba model. `Mamba` describes the mixer's fields, with `dt_init_scheme` as `dt_init`."""

    model_type = "mamba"

    conv_kernel: int = 4
    use_conv_bias: bool = True
    dt_rank: int | str = "auto"
    dt_scale: float = 1.0
    dt_min: float = 0.001
    dt_max: float = 0.1
    dt_init_scheme: str = "random"
    dt_init_floor: float = 1e-4

    def check(self) -> None:
        super().check()
        self.intermediate_size = self.intermediate_size or int(self.expand * self.hidden_size)
        self.dt_rank = step_rank("dt_rank", self.dt_rank, self.hidden_size)


class MambaBlock(BackboneBlock):
    """A block whose mixer is `Mamba`."""

    def build_mixer(self, config: MambaConfig, layer_idx: int) -> Mamba:
        return config.build(Mamba, layer_idx, dt_init=config.dt_init_scheme)


class MambaModel(Backbone):
    """The Mamba decoder, which returns hidden states."""

    config_class = MambaConfig
    block_class = MambaBlock


@register
class MambaForCausalLM(CausalLM):
    """The Mamba decoder with a language-model head."""

    model_class = MambaModel
