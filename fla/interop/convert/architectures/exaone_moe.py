"""EXAONE MoE: local and global attention, and experts with a sigmoid router."""

from fla.interop.convert.common import (
    DECODER_RENAMES,
    EXPERT_RENAMES,
    attention_heads,
    dense_fields,
    qk_norm_options,
    rotary_options,
    sigmoid_experts,
    sliding_window_entry,
)
from fla.interop.convert.conversion import Conversion, SourceOptions
from fla.models.transformer import TransformerForCausalLM


def describe(source: SourceOptions) -> Conversion:
    source.accept("sliding_window_pattern", "first_k_dense_replace")
    options = [rotary_options(source) | qk_norm_options(source.rms_norm_eps), sliding_window_entry(source)]
    if source.sliding_window is not None:  # the global layers of a model with local ones have no positions
        full, _ = source.layers_by_kind("layer_types", "full_attention", "sliding_attention")
        options.append({"layers": full, "rotary_dim": 0})
    sparse, _ = source.layers_by_kind("mlp_layer_types", "sparse", "dense")
    shared_size = source.num_shared_experts * source.moe_intermediate_size
    fields = {
        **dense_fields(source),
        **attention_heads(source),
        "attn_options": options,
        "moe": sigmoid_experts(source, sparse, source.num_experts, shared_size=shared_size),
    }
    return Conversion(TransformerForCausalLM, fields, DECODER_RENAMES | EXPERT_RENAMES)
