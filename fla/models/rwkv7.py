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
    """`num_heads` counts only without `head_dim`. `value_dim` is stored as a list, with one width for each layer."""

    model_type = "rwkv7"
    field_order = """
        attn_mode hidden_size hidden_ratio intermediate_size num_hidden_layers head_dim num_heads decay_low_rank_dim
        gate_low_rank_dim a_low_rank_dim v_low_rank_dim hidden_act max_position_embeddings norm_first norm_bias norm_eps
        attn use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size value_dim
    """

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

    def check(self) -> None:
        super().check()
        self.num_heads = count_heads(self.hidden_size, self.head_dim, self.num_heads)
        given = self.hidden_size if self.value_dim is None else self.value_dim
        widths = set(given) if isinstance(given, list | tuple) else {given}
        if len(widths) != 1 or not all(type(x) in (int, float) and x > 0 and x % self.hidden_size == 0 for x in widths):
            raise ValueError(f"`value_dim` must be one multiple of `hidden_size` for all layers, got {given!r}")
        self.value_dim = [int(*widths)] * self.num_hidden_layers


class RWKV7Block(RWKVBlock):
    def build_mixer(self, config: RWKV7Config, layer_idx: int) -> RWKV7Attention:
        first = next(index for index in range(layer_idx + 1) if config.attention_at(index) is None)
        return config.build(RWKV7Attention, layer_idx, value_dim=config.value_dim[layer_idx], first_layer_idx=first)

    def build_mlp(self, config: RWKV7Config, layer_idx: int) -> RWKV7FeedForward:
        return config.build(RWKV7FeedForward, layer_idx)


class RWKV7Model(RWKVModel):
    config_class = RWKV7Config
    block_class = RWKV7Block

    def build_layers(self, config: RWKV7Config) -> None:
        init.starts_as(self.embeddings, weight=partial(init.uniform, bound=1e-4))
        super().build_layers(config)


@register
class RWKV7ForCausalLM(CausalLM):
    model_class = RWKV7Model
    forward_order = "input_ids attention_mask inputs_embeds past_key_values labels shift_labels"

    def __init__(self, config: RWKV7Config) -> None:
        super().__init__(config)
        if not config.tie_word_embeddings:
            gain = 0.5 * max(1, math.sqrt(config.vocab_size / config.hidden_size))
            init.starts_as(self.lm_head, weight=partial(init.orthogonal, gain=gain))
