"""Llama."""

from fla.interop.convert.common import DECODER_RENAMES, attention_heads, dense_fields, rotary_options
from fla.interop.convert.conversion import Conversion, SourceOptions
from fla.models.transformer import TransformerForCausalLM


def describe(source: SourceOptions) -> Conversion:
    source.accept("pretraining_tp")
    fields = dense_fields(source) | attention_heads(source) | {"attn_options": [rotary_options(source)]}
    return Conversion(TransformerForCausalLM, fields, DECODER_RENAMES)
