"""Granite 4.0-H: Mamba-2 or attention, then an MLP and maybe experts, with constant multipliers."""

import math

from fla.interop.convert.common import (
    attention_heads,
    no_rotary_options,
    rotary_options,
)
from fla.interop.convert.conversion import Conversion, Joined, SourceOptions
from fla.models.mamba2 import Mamba2ForCausalLM


def describe(source: SourceOptions) -> Conversion:
    source.accept("mamba_n_heads", "mamba_chunk_size", "time_step_min", "time_step_max")
    source.require_silu("hidden_act")
    source.accept("layer_types")  # another name for `layers_block_type`
    _, softmax = source.layers_by_kind("layers_block_type", "linear_attention|mamba", "full_attention|attention")
    positions = rotary_options(source) if source.position_embedding_type == "rope" else no_rotary_options(source)
    attention = {
        "type": "Attention",
        **attention_heads(source),
        **positions,
        "softmax_scale": source.attention_multiplier,
    }
    overrides = [{"layers": softmax, "mixer": attention}]
    moe = {
        "num_experts": source.num_local_experts,
        "top_k": source.num_experts_per_tok,
        "intermediate_size": source.intermediate_size,
        "shared_size": source.shared_intermediate_size,
        "aux_loss_scale": source.router_aux_loss_coef,
    }
    is_sparse = bool(source.num_local_experts)
    if not is_sparse:
        overrides.append({"mlp": {"type": "GatedMLP", "intermediate_size": source.shared_intermediate_size}})
    fields = {
        "norm_eps": source.rms_norm_eps,
        "expand": source.mamba_expand,
        "head_dim": source.mamba_d_head,
        "state_size": source.mamba_d_state,
        "n_groups": source.mamba_n_groups,
        "conv_kernel": source.mamba_d_conv,
        "use_bias": source.mamba_proj_bias,
        "use_conv_bias": source.mamba_conv_bias,
        "dt_limit": getattr(source, "time_step_limit", None) or (0.0, math.inf),
        "layer_overrides": overrides,
        "moe": moe if is_sparse else None,
        "multipliers": {
            "embedding": source.embedding_multiplier,
            "residual": source.residual_multiplier,
            "logits": 1 / source.logits_scaling,
        },
    }
    renames = {
        r"^model\.norm": "backbone.norm_f",
        "^model": "backbone",
        "embed_tokens": "embeddings",
        "input_layernorm": "norm",
        "post_attention_layernorm": "mlp_norm",
        "(mamba|self_attn)": "mixer",
        r"block_sparse_moe\.input_linear\.weight": "mlp.experts.gate_up_proj",
        r"block_sparse_moe\.output_linear\.weight": "mlp.experts.down_proj",
        r"router\.layer": "router",
        "block_sparse_moe": "mlp",
        "shared_mlp": "mlp.shared" if is_sparse else "mlp",
        "output_linear": "down_proj",
    }
    return Conversion(Mamba2ForCausalLM, fields, renames, {"input_linear": Joined(("gate_proj", "up_proj"))})
