"""Mamba-2 (Dao and Gu, 2024): a stack of `Mamba2` mixers, with no MLP."""

import math

from fla.layers.mamba2 import Mamba2
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.mamba import Backbone, BackboneBlock, HeadsConfig

__all__ = ["Mamba2Block", "Mamba2Config", "Mamba2ForCausalLM", "Mamba2Model"]


class Mamba2Config(HeadsConfig):
    """Configures the Mamba-2 model. `Mamba2` describes the mixer's fields."""

    model_type = "mamba2"

    conv_kernel: int = 4
    use_conv_bias: bool = True
    conv_init: float | None = None
    A_init_range: tuple | list = (1, 16)
    D_has_hdim: bool = False
    dt_limit: tuple | list = (0.0, math.inf)
    rmsnorm: bool = True
    norm_before_gate: bool = False
    chunk_size: int = 256

    def check(self) -> None:
        super().check()
        for name in ("A_init_range", "dt_limit"):
            try:  # transformers 5 writes infinity as {"__float__": "Infinity"}, which 4 does not read
                pair = [float(x["__float__"]) if isinstance(x, dict) else x + 0 for x in getattr(self, name)]
            except (TypeError, KeyError):
                raise ValueError(f"`{name}` must be a pair of numbers, got {getattr(self, name)!r}") from None
            setattr(self, name, tuple(pair))


class Mamba2Block(BackboneBlock):
    """A block whose mixer is `Mamba2`."""

    def build_mixer(self, config: Mamba2Config, layer_idx: int) -> Mamba2:
        return config.build(Mamba2, layer_idx)


class Mamba2Model(Backbone):
    """The Mamba-2 decoder, which returns hidden states."""

    config_class = Mamba2Config
    block_class = Mamba2Block


@register
class Mamba2ForCausalLM(CausalLM):
    """The Mamba-2 decoder with a language-model head."""

    model_class = Mamba2Model
