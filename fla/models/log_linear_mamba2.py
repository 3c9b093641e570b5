"""Log-linear Mamba-2 (Guo et al., 2025): `LogLinearMamba2` mixers, each followed by an MLP."""

from fla.layers.log_linear_mamba2 import LogLinearMamba2
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.mamba import Backbone, BackboneBlock
from fla.models.mamba2 import Mamba2Config
from fla.modules.mlp import GatedMLP

__all__ = ["LogLinearMamba2Block", "LogLinearMamba2Config", "LogLinearMamba2ForCausalLM", "LogLinearMamba2Model"]


class LogLinearMamba2Config(Mamba2Config):
    """Configures the log-linear Mamba-2 model. `LogLinearMamba2` describes the mixer's fields."""

    model_type = "log_linear_mamba2"
    lacks = ("attn", "residual_in_fp32")

    residual_in_fp32: bool = False
    chunk_size: int = 64


class LogLinearMamba2Block(BackboneBlock):
    """A block whose mixer is `LogLinearMamba2`."""

    names = ("mixer_norm", "mixer", "mlp_norm", "mlp")
    sublayers = 2

    def build_mixer(self, config: LogLinearMamba2Config, layer_idx: int) -> LogLinearMamba2:
        return config.build(LogLinearMamba2, layer_idx, num_heads=config.num_heads)

    def build_mlp(self, config: LogLinearMamba2Config, layer_idx: int) -> GatedMLP:
        return GatedMLP(config.hidden_size, 4, fuse_swiglu=config.fuse_swiglu)


class LogLinearMamba2Model(Backbone):
    """The log-linear Mamba-2 decoder, which returns hidden states."""

    config_class = LogLinearMamba2Config
    block_class = LogLinearMamba2Block


@register
class LogLinearMamba2ForCausalLM(CausalLM):
    """The log-linear Mamba-2 decoder with a language-model head."""

    model_class = LogLinearMamba2Model
    trains_without_logits = True
