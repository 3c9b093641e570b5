"""IsoKDN: the standard decoder with `IsotropicKalmanDeltaNetwork` as its mixer."""

from fla.layers.iso_kdn import IsotropicKalmanDeltaNetwork
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["IsoKDNBlock", "IsoKDNConfig", "IsoKDNForCausalLM", "IsoKDNModel"]


class IsoKDNConfig(DecoderConfig):
    """Configures the IsoKDN model. `IsotropicKalmanDeltaNetwork` describes the mixer's fields."""

    model_type = "iso_kdn"

    attn_mode: str = "chunk"
    expand_v: float = 1.0
    head_dim: int = 128
    num_heads: int = 16
    num_v_heads: int | None = None
    use_short_conv: bool = True
    conv_size: int = 4
    omega_min: float = 0.0
    r_min: float = 0.01
    info_scale: float | None = None


class IsoKDNBlock(Block):
    """A block whose mixer is `IsotropicKalmanDeltaNetwork`."""

    def build_mixer(self, config: IsoKDNConfig, layer_idx: int) -> IsotropicKalmanDeltaNetwork:
        return config.build(IsotropicKalmanDeltaNetwork, layer_idx)


class IsoKDNModel(Decoder):
    """The IsoKDN decoder, which returns hidden states."""

    config_class = IsoKDNConfig
    block_class = IsoKDNBlock


@register
class IsoKDNForCausalLM(CausalLM):
    """The IsoKDN decoder with a language-model head."""

    model_class = IsoKDNModel
    trains_without_logits = True
