"""Qwen3.5, dense or with experts: Gated DeltaNet, gated softmax attention and zero-centred norms."""

from dataclasses import replace

from fla.interop.convert.common import (
    DECODER_RENAMES,
    EXPERT_RENAMES,
    attention_heads,
    dense_fields,
    gated_deltanet_options,
    qk_norm_options,
    rotary_options,
    softmax_experts,
)
from fla.interop.convert.conversion import Conversion, Joined, SourceOptions
from fla.models.gated_deltanet import GatedDeltaNetForCausalLM

GATED_DELTANET_RENAMES = {
    r"linear_attn\.norm": "attn.o_norm",
    "out_proj": "o_proj",
    "in_proj_z": "g_proj",
    "in_proj_b": "b_proj",
    "in_proj_a": "a_proj",
}


def describe(source: SourceOptions) -> Conversion:
    _, softmax = source.layers_by_kind("layer_types", "linear_attention", "full_attention")
    attention = {
        **rotary_options(source, may_be_partial=True),
        **qk_norm_options(source.rms_norm_eps, "zero_centered"),
        "use_output_gate": True,
    }
    fields = {
        **dense_fields(source),
        **gated_deltanet_options(source),
        "zero_centered_norm": True,
        "attn": {"layers": softmax, **attention_heads(source)},
        "attn_options": [attention] if softmax else None,
    }
    renames = GATED_DELTANET_RENAMES | DECODER_RENAMES
    return Conversion(GatedDeltaNetForCausalLM, fields, renames, joined_modules(source))


def describe_with_experts(source: SourceOptions) -> Conversion:
    return add_experts(describe(source), source)


def joined_modules(source: SourceOptions) -> dict[str, Joined]:
    return {
        "in_proj_qkv": Joined(("q_proj", "k_proj", "v_proj")),
        "attn.conv1d": Joined(("q_conv1d", "k_conv1d", "v_conv1d")),
        "q_proj": Joined(("q_proj", "g_proj"), blocks=source.num_attention_heads),
    }


def add_experts(dense: Conversion, source: SourceOptions, sparse_layers: list[int] | None = None) -> Conversion:
    """Returns `dense` with Qwen's routed experts and gated shared expert, by default in all layers."""
    layers = list(range(source.num_hidden_layers)) if sparse_layers is None else sparse_layers
    moe = softmax_experts(source, layers, shared_size=source.shared_expert_intermediate_size, shared_gate=True)
    return replace(dense, fields=dense.fields | {"moe": moe}, renames={**dense.renames, **EXPERT_RENAMES})
