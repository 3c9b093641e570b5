"""Nemotron-H: each block has one sublayer, which is Mamba-2, attention, an ungated MLP or ungated experts."""

from fla.interop.convert.common import (
    EXPERT_RENAMES,
    attention_heads,
    mamba_expansion,
    no_rotary_options,
    sigmoid_experts,
    step_size_fields,
)
from fla.interop.convert.conversion import Conversion, SourceOptions
from fla.models.mamba2 import Mamba2ForCausalLM

# Hints for kernels, initial values, the MTP head's layout, and options that transformers' model does not read either.
_WITHOUT_EFFECT = (
    "use_mamba_kernels",
    "chunk_size",
    "mamba_ssm_cache_dtype",
    "moe_shared_expert_overlap",
    "num_logits_to_keep",
    "rescale_prenorm_residual",
    "num_nextn_predict_layers",
    "mtp_layers_block_type",
    "expand",
    "residual_in_fp32",
)


def describe(source: SourceOptions) -> Conversion:
    source.accept(*_WITHOUT_EFFECT)
    source.require_silu("mamba_hidden_act")
    kinds = ("linear_attention|mamba", "full_attention|attention", "mlp", "moe")
    _, softmax, dense, sparse = source.layers_by_kind("layers_block_type", *kinds)
    attention = {"type": "Attention", **attention_heads(source), **no_rotary_options(source)}
    mlp = {"type": "UngatedMLP", "intermediate_size": source.intermediate_size, "hidden_act": "sqrelu"}
    experts = {
        "shared_size": source.moe_shared_expert_intermediate_size,
        "activation": "sqrelu",
        "latent_size": source.moe_latent_size,
    }
    fields = {
        **step_size_fields(source),
        "norm_eps": source.layer_norm_epsilon,
        "expand": mamba_expansion(source.mamba_num_heads * source.mamba_head_dim, source.hidden_size),
        "head_dim": source.mamba_head_dim,
        "state_size": source.ssm_state_size,
        "n_groups": source.n_groups,
        "conv_kernel": source.conv_kernel,
        "use_bias": source.use_bias,
        "use_conv_bias": source.use_conv_bias,
        "dt_limit": source.time_step_limit,
        "layer_overrides": [
            {"layers": softmax, "mixer": attention},
            {"layers": dense, "mixer": None, "mlp": mlp},
            {"layers": sparse, "mixer": None},
        ],
        "moe": sigmoid_experts(source, sparse, source.n_routed_experts, **experts),
    }
    feed_forward = "|".join(map(str, dense + sparse))
    renames = {
        "^model": "backbone",
        "embedding": "embeddings",
        rf"(layers\.({feed_forward}))\.norm": r"\1.mlp_norm",
        rf"(layers\.({feed_forward}))\.mixer": r"\1.mlp",
        "fc1_latent_proj": "to_latent",
        "fc2_latent_proj": "from_latent",
    }
    return Conversion(Mamba2ForCausalLM, fields, renames | EXPERT_RENAMES)
