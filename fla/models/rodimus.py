"""Rodimus (He et al., 2024). A block of Rodimus+ adds shared-key attention, which feeds only its MLP."""

import math
from typing import Any

from torch import Tensor

from fla.layers.rodimus import RodimusAttention, SlidingWindowSharedKeyAttention
from fla.models.base.block import Block, Call
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder
from fla.models.base.layer_spec import ModuleSpec
from fla.modules.mlp import GatedMLP
from fla.modules.norm import RMSNorm
from fla.utils.precision import widen

__all__ = ["RodimusBlock", "RodimusConfig", "RodimusForCausalLM", "RodimusModel"]
_SHARED_KEY_DEFAULTS = {"window_size": 1024, "rope_theta": 10000.0, "qkv_bias": False, "qk_norm": False}


class RodimusConfig(DecoderConfig):
    """Configures the Rodimus model. `RodimusAttention` describes the mixer's fields.

    Args:
        ska_attn: A dict of arguments for `SlidingWindowSharedKeyAttention`, which "rodimus_plus" blocks need.
        block_residual_in_fp32: Keeps the residual in float32 between blocks.
    """

    model_type = "rodimus"
    lacks = ("attnres_block_size",)

    block_type: str = "rodimus_plus"
    attn_mode: str = "chunk"
    residual_in_fp32: bool = True
    block_residual_in_fp32: bool = False
    expand_ratio: int = 64
    input_gate_low_rank: int | str = "auto"
    use_short_conv: bool = True
    conv_size: int = 4
    hidden_ratio: float | None = 4 / 3
    norm_eps: float = 1e-5
    k_norm_eps: float | None = None
    ska_attn: dict | None = None
    bos_token_id: int | None = 126080
    eos_token_id: int | list | None = 126081
    tie_word_embeddings: bool = True
    vocab_size: int = 126464

    def check(self) -> None:
        super().check()
        if self.ska_attn is not None:
            if not isinstance(self.ska_attn, dict) or not isinstance(self.ska_attn.get("num_heads"), int | float):
                raise ValueError(f"`ska_attn` must be a dict with `num_heads`, got {self.ska_attn!r}")
            self.ska_attn = _SHARED_KEY_DEFAULTS | self.ska_attn


class StreamNorm(RMSNorm):
    """Returns the dtype of the weights, even where the residual stream is float32."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x).to(self.weight.dtype)  # type: ignore[union-attr]


class RodimusBlock(Block):
    """A `RodimusAttention` mixer. Rodimus+ adds shared-key attention and an MLP."""

    def __init__(self, config: RodimusConfig, layer_idx: int) -> None:
        recurrent = config.layer_spec(layer_idx).mixer == ModuleSpec()
        plus = recurrent and config.block_type == "rodimus_plus"
        if recurrent:
            self.names = ("mixer_norm", "mixer", "mlp_norm", "mlp")[: 4 if plus else 2]  # type: ignore[misc]
        super().__init__(config, layer_idx)
        self.ska_attn_norm: Any = self.build_norm(config) if plus and self.has_mlp else None
        if self.ska_attn_norm is not None:
            if config.ska_attn is None:
                raise ValueError("the `block_type` 'rodimus_plus' needs `ska_attn`, such as {'num_heads': 16}")
            options = {key: config.ska_attn[key] for key in ("num_heads", *_SHARED_KEY_DEFAULTS)}
            self.ska_attn = config.build(SlidingWindowSharedKeyAttention, layer_idx, **options)

    @staticmethod
    def build_norm(config: RodimusConfig) -> StreamNorm:
        return StreamNorm(config.hidden_size, eps=config.norm_eps)

    def build_mixer(self, config: RodimusConfig, layer_idx: int) -> RodimusAttention:
        return config.build(RodimusAttention, layer_idx)

    def build_mlp(self, config: RodimusConfig, layer_idx: int) -> GatedMLP:
        width = config.intermediate_size or 8 * math.ceil(int((config.hidden_ratio or 4 / 3) * config.hidden_size) / 8)
        return GatedMLP(config.hidden_size, None, width, config.hidden_act, config.fuse_swiglu)

    def transform(self, x: Tensor, call: Call) -> Tensor:
        stays_wide = self.config.block_residual_in_fp32
        h = widen(x) if stays_wide or self.config.residual_in_fp32 else x
        if self.has_mixer:
            mixer_norm, mixer = self.mixer_parts()
            h = h + call.run(mixer, mixer_norm(x), True)
        if self.has_mlp:
            mlp_norm, mlp = self.mlp_parts()
            seen = h if self.ska_attn_norm is None else h + call.run(self.ska_attn, self.ska_attn_norm(h))
            h = h + call.run(mlp, mlp_norm(seen))
        return h if stays_wide else h.to(x.dtype)


class RodimusModel(Decoder):
    """The Rodimus decoder, which returns hidden states."""

    config_class = RodimusConfig
    block_class = RodimusBlock


@register
class RodimusForCausalLM(CausalLM):
    """The Rodimus decoder with a language-model head."""

    model_class = RodimusModel
