"""RWKV-7 "Goose" (Peng et al., 2025)."""

import math
from functools import partial
from typing import Any

from fla.layers.rwkv7 import RWKV7Attention, RWKV7FeedForward, count_heads
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.rwkv import RWKVBlock, RWKVConfig, RWKVModel
from fla.modules import init

__all__ = ["RWKV7Block", "RWKV7Config", "RWKV7FeedForward", "RWKV7ForCausalLM", "RWKV7Model"]


class RWKV7Config(RWKVConfig):
    """Configures the RWKV-7 model. `RWKV7Attention` describes the mixer's fields.

    `num_heads` counts only without `head_dim`. `value_dim` is stored as a list, with one width for each layer.
    """

    model_type = "rwkv7"

    head_dim: int | None = 64
    num_heads: int | None = None
    decay_low_rank_dim: int | None = 64
    gate_low_rank_dim: int | None = 128
    a_low_rank_dim: int | None = 64
    v_low_rank_dim: int | None = 16
    use_l2warp: bool = True
    value_dim: Any = None

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        foreign = "head_size" in config_dict and "head_dim" not in config_dict
        if foreign or "Rwkv7ForCausalLM" in (config_dict.get("architectures") or ()):
            raise ValueError(
                "this config belongs to another port of RWKV-7 (`Rwkv7ForCausalLM`, `head_size`), whose weights have "
                "other names. Load it with its own code, in a process that does not import `fla`."
            )
        return super().from_dict(config_dict, **kwargs)

    def first_rwkv7_layer(self) -> int:
        return self.layers_with_mixer(None, RWKV7Attention)[0]

    def check(self) -> None:
        super().check()
        self.num_heads = count_heads(self.hidden_size, self.head_dim, self.num_heads)
        given = self.hidden_size if self.value_dim is None else self.value_dim
        widths = set(given) if isinstance(given, list | tuple) else {given}
        if len(widths) != 1 or not all(type(x) in (int, float) and x > 0 and x % self.hidden_size == 0 for x in widths):
            raise ValueError(f"`value_dim` must be one multiple of `hidden_size` for all layers, got {given!r}")
        self.value_dim = [int(*widths)] * self.num_hidden_layers


class RWKV7Block(RWKVBlock):
    """A block whose mixer is `RWKV7Attention`."""

    def build_mixer(self, config: RWKV7Config, layer_idx: int) -> RWKV7Attention:
        first = config.first_rwkv7_layer()
        return config.build(RWKV7Attention, layer_idx, value_dim=config.value_dim[layer_idx], first_layer_idx=first)

    def build_mlp(self, config: RWKV7Config, layer_idx: int) -> RWKV7FeedForward:
        return config.build(RWKV7FeedForward, layer_idx)


class RWKV7Model(RWKVModel):
    """The RWKV-7 decoder, which returns hidden states."""

    config_class = RWKV7Config
    block_class = RWKV7Block

    def build_layers(self, config: RWKV7Config) -> None:
        init.starts_as(self.embeddings, weight=partial(init.uniform, bound=1e-4))
        super().build_layers(config)


@register
class RWKV7ForCausalLM(CausalLM):
    """The RWKV-7 decoder with a language-model head."""

    model_class = RWKV7Model

    def __init__(self, config: RWKV7Config) -> None:
        super().__init__(config)
        if not config.tie_word_embeddings:
            gain = 0.5 * max(1, math.sqrt(config.vocab_size / config.hidden_size))
            init.starts_as(self.lm_head, weight=partial(init.orthogonal, gain=gain))
