"""Samba (Ren et al., 2024): `Mamba` mixers and sliding-window attention in turn, each followed by an MLP."""

from typing import Any

from fla.layers.base.linear import warn_ignored
from fla.layers.mamba import Mamba, step_rank
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.mamba import Backbone, BackboneBlock, BackboneConfig
from fla.modules.mlp import GatedMLP

__all__ = ["SambaBlock", "SambaConfig", "SambaForCausalLM", "SambaModel"]
_ATTENTION: dict[str, Any] = {
    "layers": tuple(range(1, 18, 2)),
    "num_heads": 18,
    "num_kv_heads": 18,
    "qkv_bias": False,
    "window_size": 2048,
    "rope_theta": 10000.0,
}


class SambaConfig(BackboneConfig):
    """Configures the Samba model. `Mamba` describes the mixer's fields.

    `intermediate_size` is Mamba's inner width. The default `attn` is cut to the layers that exist.

    Args:
        time_step_rank, time_step_scale, time_step_min, time_step_max: The mixer's `dt_rank`, `dt_scale`, `dt_min` and
            `dt_max`.
        time_step_init_scheme, time_step_floor: Its `dt_init` and `dt_init_floor`.
    """

    model_type = "samba"
    lacks = ()

    hidden_size: int = 2304
    num_hidden_layers: int = 18
    hidden_act: str = "swish"
    attn = _ATTENTION  # with an annotation it would be a mutable default of transformers' dataclass
    conv_kernel: int = 4
    use_conv_bias: bool = True
    time_step_rank: int | str = "auto"
    time_step_scale: float = 1.0
    time_step_min: float = 0.001
    time_step_max: float = 0.1
    time_step_init_scheme: str = "random"
    time_step_floor: float = 1e-4

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "attn" and value in (_ATTENTION, _ATTENTION | {"layers": list(_ATTENTION["layers"])}):
            value = value | {"layers": [index for index in value["layers"] if index < self.num_hidden_layers]}
        super().__setattr__(name, value)

    def check(self) -> None:
        super().check()
        self.intermediate_size = self.intermediate_size or int(self.expand * self.hidden_size)
        self.time_step_rank = step_rank("time_step_rank", self.time_step_rank, self.hidden_size)
        warn_ignored(self, use_conv_bias=True)


class SambaBlock(BackboneBlock):
    """A block whose mixer is `Mamba`."""

    names = ("mixer_norm", "mixer", "mlp_norm", "mlp")

    def build_mixer(self, config: SambaConfig, layer_idx: int) -> Mamba:
        return config.build(
            Mamba,
            layer_idx,
            omit=("use_conv_bias", "hidden_act"),
            dt_rank=config.time_step_rank,
            dt_min=config.time_step_min,
            dt_max=config.time_step_max,
            dt_init=config.time_step_init_scheme,
            dt_scale=config.time_step_scale,
            dt_init_floor=config.time_step_floor,
        )

    def build_mlp(self, config: SambaConfig, layer_idx: int) -> GatedMLP:
        return GatedMLP(config.hidden_size, config.hidden_ratio, None, config.hidden_act, config.fuse_swiglu)


class SambaModel(Backbone):
    """The Samba decoder, which returns hidden states."""

    config_class = SambaConfig
    block_class = SambaBlock


@register
class SambaForCausalLM(CausalLM):
    """The Samba decoder with a language-model head."""

    model_class = SambaModel
