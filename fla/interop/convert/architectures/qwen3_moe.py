"""Qwen3 with experts. A sliding window applies to all layers."""

from fla.interop.convert.common import (
    DECODER_RENAMES,
    EXPERT_RENAMES,
    attention_heads,
    dense_fields,
    qk_norm_options,
    qwen_sparse_layers,
    rotary_options,
    softmax_experts,
)
from fla.interop.convert.conversion import Conversion, SourceOptions
from fla.models.transformer import TransformerForCausalLM


def describe(source: SourceOptions) -> Conversion:
    source.accept("use_sliding_window", "max_window_layers")
    fields = {
        **dense_fields(source),
        **attention_heads(source),
        "window_size": source.sliding_window,
        "attn_options": [rotary_options(source) | qk_norm_options(source.rms_norm_eps)],
        "moe": softmax_experts(source, qwen_sparse_layers(source)),
    }
    return Conversion(TransformerForCausalLM, fields, DECODER_RENAMES | EXPERT_RENAMES)
