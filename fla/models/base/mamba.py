"""The base classes of the Mamba models."""

import math
from functools import partial
from typing import Any, ClassVar

from torch import nn

from fla.models.base.block import Block
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder
from fla.modules import init


class BackboneConfig(DecoderConfig):
    """The fields that the Mamba models share.

    Args:
        expand: The mixer's inner width, as a multiple of `hidden_size`.
        residual_in_fp32: Changes nothing: each sum is taken in float32 and rounded, with or without it.
        rescale_prenorm_residual: Divides new output projections by the square root of the number of sublayers.
    """

    lacks: ClassVar[tuple[str, ...]] = ("attn", "attnres_block_size")

    num_hidden_layers: int = 48
    norm_eps: float = 1e-5
    pad_token_id: int | None = 0
    hidden_act: str = "silu"
    expand: float = 2
    state_size: int = 16
    use_bias: bool = False
    residual_in_fp32: bool = False
    rescale_prenorm_residual: bool = False


class HeadsConfig(BackboneConfig):
    """The fields of the Mamba models that have heads. `num_heads` follows from them."""

    head_dim: int = 64
    n_groups: int = 1
    state_size: int = 128
    dt_min: float = 0.001
    dt_max: float = 0.1
    dt_init_floor: float = 1e-4
    chunk_size: int = 64
    residual_in_fp32: bool = True
    rescale_prenorm_residual: bool = True

    def check(self) -> None:
        super().check()
        self.num_heads = int(self.expand * self.hidden_size) // max(self.head_dim, 1)


class BackboneBlock(Block):
    """A block with Mamba's checkpoint names, and by default no MLP."""

    names: ClassVar[tuple[str, ...]] = ("norm", "mixer")
    sublayers: ClassVar[int] = 1  # that `rescale_prenorm_residual` counts in each layer

    def __init__(self, config: Any, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        start = partial(init.fan_in, divisor=math.sqrt(self.sublayers * config.num_hidden_layers))
        for name, module in self.named_modules():
            scaled = name.endswith(("out_proj", "down_proj")[: self.sublayers]) and isinstance(module, nn.Linear)
            if scaled and config.rescale_prenorm_residual:
                init.starts_as(module, weight=start)


class Backbone(Decoder):
    """A decoder with Mamba's checkpoint names."""

    base_model_prefix = "backbone"
    norm_name = "norm_f"
    pads_embedding = False
