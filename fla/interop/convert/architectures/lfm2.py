"""LFM2: gated short convolutions, and attention with norms on q and k."""

import math

from fla.interop.convert.common import (
    DECODER_RENAMES,
    attention_heads,
    qk_norm_options,
    rotary_options,
)
from fla.interop.convert.conversion import Conversion, SourceOptions
from fla.models.transformer import TransformerForCausalLM


def describe(source: SourceOptions) -> Conversion:
    source.accept("full_attn_idxs")
    convolving, softmax = source.layers_by_kind("layer_types", "conv", "full_attention")
    convolution = {"type": "GatedShortConv", "conv_size": source.conv_L_cache, "use_bias": source.conv_bias}
    attention = rotary_options(source) | qk_norm_options(source.norm_eps)
    fields = {
        **attention_heads(source),
        "norm_eps": source.norm_eps,
        "intermediate_size": _mlp_width(source),
        "attn_options": [attention] if softmax else None,
        "layer_overrides": [{"layers": convolving, "mixer": convolution}],
    }
    renames = {
        r"conv\.conv": "attn.conv1d",
        "conv": "attn",
        "out_proj": "o_proj",
        "([qk])_layernorm": r"\1_norm",
        "operator_norm": "attn_norm",
        "ffn_norm": "mlp_norm",
        "embedding_norm": "norm",
        "feed_forward": "mlp",
        "w1": "gate_proj",
        "w3": "up_proj",
        "w2": "down_proj",
    }
    return Conversion(TransformerForCausalLM, fields, renames | DECODER_RENAMES)


def _mlp_width(source: SourceOptions) -> int:
    factor, multiple = source.block_ffn_dim_multiplier, source.block_multiple_of
    if not source.block_auto_adjust_ff_dim:
        return source.intermediate_size
    width = 2 * source.intermediate_size // 3
    return width if factor is None else multiple * math.ceil(int(factor * width) / multiple)
