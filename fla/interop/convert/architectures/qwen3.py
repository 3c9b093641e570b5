"""Qwen3: Llama with norms on q and k."""

from fla.interop.convert.common import (
    DECODER_RENAMES,
    attention_heads,
    dense_fields,
    qk_norm_options,
    rotary_options,
    sliding_window_entry,
)
from fla.interop.convert.conversion import Conversion, SourceOptions
from fla.models.transformer import TransformerForCausalLM


def describe(source: SourceOptions) -> Conversion:
    options = [rotary_options(source) | qk_norm_options(source.rms_norm_eps), sliding_window_entry(source)]
    fields = dense_fields(source) | attention_heads(source) | {"attn_options": options}
    return Conversion(TransformerForCausalLM, fields, DECODER_RENAMES)
