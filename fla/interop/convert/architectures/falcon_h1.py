"""Falcon-H1: Mamba-2 beside attention in every block, with constant multipliers throughout."""

import math

from fla.interop.convert.common import DECODER_RENAMES, attention_heads, dense_fields, mamba_expansion, rotary_options
from fla.interop.convert.conversion import Conversion, SourceOptions
from fla.models.transformer import TransformerForCausalLM


def describe(source: SourceOptions) -> Conversion:
    source.accept("mamba_expand", "mamba_d_ssm", "mamba_chunk_size", "num_logits_to_keep")
    source.accept("time_step_min", "time_step_max")
    if bool(source.projectors_bias) != bool(source.mamba_proj_bias):  # ours has both biases or neither
        raise source.refusal("projectors_bias")
    mamba = {
        "expand": mamba_expansion(source.mamba_n_heads * source.mamba_d_head, source.hidden_size),
        "head_dim": source.mamba_d_head,
        "state_size": source.mamba_d_state,
        "n_groups": source.mamba_n_groups,
        "conv_kernel": source.mamba_d_conv,
        "use_bias": source.mamba_proj_bias,
        "use_conv_bias": source.mamba_conv_bias,
        "rmsnorm": source.mamba_rms_norm,
        "norm_before_gate": source.mamba_norm_before_gate,
        "norm_eps": source.rms_norm_eps,
        "in_proj_scales": list(source.ssm_multipliers),
    }
    limit = list(getattr(source, "time_step_limit", None) or (0, math.inf))
    if limit != [0, math.inf]:  # releases of transformers write infinity in different ways
        mamba["dt_limit"] = limit
    attention = attention_heads(source) | rotary_options(source)
    attention["softmax_scale"] = source.key_multiplier / math.sqrt(attention["head_dim"])
    mixer = {
        "type": "ParallelMambaAttention",
        "mamba": mamba,
        "attention": attention,
        "mamba_in": source.ssm_in_multiplier,
        "mamba_out": source.ssm_out_multiplier,
        "attention_in": source.attention_in_multiplier,
        "attention_out": source.attention_out_multiplier,
    }
    gate_scale, output_scale = source.mlp_multipliers
    mlp = {
        "type": "ScaledGatedMLP",
        "intermediate_size": source.intermediate_size,
        "gate_scale": gate_scale,
        "output_scale": output_scale,
    }
    fields = {
        **dense_fields(source),
        "layer_overrides": [{"mixer": mixer, "mlp": mlp}],
        "multipliers": {"embedding": source.embedding_multiplier, "logits": source.lm_head_multiplier},
    }
    renames = {
        "self_attn": "attn.attention",
        "mamba": "attn.mamba",
        "feed_forward": "mlp",
        "pre_ff_layernorm": "mlp_norm",
        "final_layernorm": "norm",
    }
    return Conversion(TransformerForCausalLM, fields, renames | DECODER_RENAMES)
