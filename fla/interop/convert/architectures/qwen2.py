"""Qwen2 and Qwen2.5: Llama with biases on q, k and v."""

from fla.interop.convert.common import (
    DECODER_RENAMES,
    attention_heads,
    dense_fields,
    rotary_options,
    sliding_window_entry,
)
from fla.interop.convert.conversion import Conversion, SourceOptions
from fla.models.transformer import TransformerForCausalLM


def describe(source: SourceOptions) -> Conversion:
    attention = {"qkv_bias": True, "attn_options": [rotary_options(source), sliding_window_entry(source)]}
    fields = dense_fields(source) | attention_heads(source) | attention
    return Conversion(TransformerForCausalLM, fields, DECODER_RENAMES)
