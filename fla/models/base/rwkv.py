"""The base classes of RWKV-6 and RWKV-7."""

import math
from functools import partial
from typing import Any

from torch import Tensor

from fla.layers.base.mixer import Mixer
from fla.models.base.block import Block, Call
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder
from fla.modules import init
from fla.modules.norm import LayerNorm


class RWKVConfig(DecoderConfig):
    """The fields that RWKV-6 and RWKV-7 share.

    Args:
        norm_first: Adds a norm after the embeddings.
        norm_bias: Whether the layer norms have a bias.
    """

    lacks = ("attnres_block_size",)

    attn_mode: str = "chunk"
    hidden_act: str = "sqrelu"
    norm_first: bool = True
    norm_bias: bool = True
    norm_eps: float = 1e-5


class RWKVBlock(Block):
    """A time mix and a channel mix, each behind a layer norm."""

    names = ("attn_norm", "attn", "ffn_norm", "ffn")

    def __init__(self, config: RWKVConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.pre_norm = self.build_norm(config) if config.norm_first and layer_idx == 0 else None

    @staticmethod
    def build_norm(config: RWKVConfig) -> LayerNorm:
        return LayerNorm(config.hidden_size, bias=config.norm_bias, eps=config.norm_eps)

    def build_attention(self, config: RWKVConfig, entry: dict[str, Any]) -> Mixer:
        attention: Any = super().build_attention(config, entry)
        init.starts_as(attention.o_proj, weight=partial(init.fan_in, divisor=math.sqrt(2 * config.num_hidden_layers)))
        return attention

    def transform(self, x: Tensor, call: Call) -> Tensor:
        return super().transform(x if self.pre_norm is None else self.pre_norm(x), call)


class RWKVModel(Decoder):
    """The decoder that RWKV-6 and RWKV-7 share."""
