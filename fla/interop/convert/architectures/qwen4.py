"""Qwen4, dense or with experts: Qwen3.5 with indexed attention and several residual streams."""

from fla.interop.convert.architectures import qwen3_5
from fla.interop.convert.architectures.qwen4_ngrams import add_ngrams
from fla.interop.convert.common import (
    DECODER_RENAMES,
    attention_heads,
    dense_fields,
    gated_deltanet_options,
    rotary_options,
)
from fla.interop.convert.conversion import Conversion, SourceOptions
from fla.models.gated_deltanet import GatedDeltaNetForCausalLM


def describe(source: SourceOptions) -> Conversion:
    _, indexed = source.layers_by_kind("layer_types", "linear_attention", "indexed_attention")
    attention = {
        "type": "IndexedAttention",
        **attention_heads(source),
        **rotary_options(source, may_be_partial=True),
        "index_heads": source.indexer_n_heads,
        "index_head_dim": source.indexer_head_dim,
        "index_group_size": source.indexer_compress_ratio,
        "index_budget": source.indexer_budget,
    }
    fields = {
        **dense_fields(source),
        **gated_deltanet_options(source),
        "output_gate_activation": source.output_gate_type or "silu",
        "residual_streams": {"count": source.hc_count, "rank": source.hc_lowrank},
        "layer_overrides": [{"layers": indexed, "mixer": attention}],
    }
    renames = {
        r"indexer\.index_qk_proj": "index_proj",
        r"indexer\.([qk])_layernorm": r"index_\1_norm",
        "(attn|mlp)_hyper_connection": r"\1_norm",
        "hyper_connection_mixer": "norm",
        "hc_norm": "norm",
        "input_mix_weight_(down|up)": r"read_\1",
        "block_inject_weight": "write_proj",
    }
    renames |= qwen3_5.GATED_DELTANET_RENAMES | DECODER_RENAMES
    return Conversion(GatedDeltaNetForCausalLM, fields, renames, qwen3_5.joined_modules(source))


def describe_with_experts(source: SourceOptions) -> Conversion:
    source.accept("num_mtp_layers", "mtp_layer_types")
    return add_ngrams(qwen3_5.add_experts(describe(source), source), source)
