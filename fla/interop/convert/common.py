"""The parts that several architectures share."""

import math
from typing import Any

from fla.interop.convert.conversion import Fields, SourceOptions

DECODER_RENAMES = {
    r"embed_tokens": "embeddings",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "mlp_norm",
    r"(self|linear)_attn": "attn",
}
EXPERT_RENAMES = {
    r"(gate\.)?e_score_correction_bias": "router.correction_bias",
    r"gate": "router",
    r"shared_expert_gate": "shared_gate",
    r"shared_experts?": "shared",
}


def dense_fields(source: SourceOptions) -> Fields:
    """Returns the fields of a Llama-like decoder's norms and SwiGLU MLP."""
    source.require_silu("hidden_act")
    return {"norm_eps": source.rms_norm_eps, "intermediate_size": getattr(source, "intermediate_size", None)}


def attention_heads(source: SourceOptions) -> Fields:
    return {"num_heads": source.num_attention_heads, "num_kv_heads": source.num_key_value_heads}


def attention_head_dim(source: SourceOptions) -> int:
    return getattr(source, "head_dim", None) or source.hidden_size // source.num_attention_heads


def rope_settings(source: SourceOptions) -> Fields:
    """Returns the rotary settings as one dict, in transformers 4 as in 5."""
    found = [getattr(source, name, None) for name in ("rope_parameters", "rope_scaling")]
    outside = {name: getattr(source, name, None) for name in ("rope_theta", "partial_rotary_factor")}
    return outside | dict(found[0] or found[1] or {})


def rotary_options(source: SourceOptions, may_be_partial: bool = False) -> Fields:
    """Returns the arguments of `Attention` that set its head size and rotary positions."""
    rope, head_dim = rope_settings(source), attention_head_dim(source)
    theta, share = rope.pop("rope_theta"), rope.pop("partial_rotary_factor") or 1
    if share != 1 and not may_be_partial:
        raise ValueError(f"cannot convert a {source.model_type} with `partial_rotary_factor={share}`")
    for key in ("mrope_section", "mrope_interleaved"):  # a text token has the same position on all three axes
        rope.pop(key, None)
    rope["rope_type"] = rope.pop("rope_type", rope.pop("type", "default"))
    if rope["rope_type"] == "yarn":
        original = rope.get("original_max_position_embeddings") or source.max_position_embeddings
        factor = rope.get("factor") or source.max_position_embeddings / original
        rope |= {"original_max_position_embeddings": original, "factor": factor}
    return {
        "head_dim": head_dim,
        "rope_theta": theta,
        "rotary_dim": int(head_dim * share),
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
    }


def no_rotary_options(source: SourceOptions) -> Fields:
    """Returns the arguments of an `Attention` without positions."""
    source.accept("rope_parameters", "rope_scaling", "rope_theta")
    return {"head_dim": attention_head_dim(source), "rotary_dim": 0}


def qk_norm_options(eps: float, kind: str = "head") -> Fields:
    return {"qk_norm": True, "qk_norm_eps": eps, "qk_norm_kind": kind}


def sliding_window_entry(source: SourceOptions) -> Fields:
    """Returns the entry of `attn_options` for the layers whose type is "sliding_attention"."""
    source.accept("use_sliding_window", "max_window_layers")
    local, _ = source.layers_by_kind("layer_types", "sliding_attention", "full_attention")
    return {"layers": local, "window_size": source.sliding_window}


def gated_deltanet_options(source: SourceOptions) -> Fields:
    return {
        "num_heads": source.linear_num_key_heads,
        "num_v_heads": source.linear_num_value_heads,
        "head_dim": source.linear_key_head_dim,
        "expand_v": source.linear_value_head_dim / source.linear_key_head_dim,
        "conv_size": source.linear_conv_kernel_dim,
    }


def softmax_experts(source: SourceOptions, layers: list[int], **options: Any) -> Fields | None:
    """Returns `moe` for Qwen's router, or None if no layer is sparse."""
    moe = {
        "layers": layers,
        "num_experts": source.num_experts,
        "top_k": source.num_experts_per_tok,
        "intermediate_size": source.moe_intermediate_size,
        "normalize": bool(getattr(source, "norm_topk_prob", True)),
        "aux_loss_scale": source.router_aux_loss_coef,
    }
    return moe | options if layers and moe["num_experts"] else None


def qwen_sparse_layers(source: SourceOptions) -> list[int]:
    dense = source.mlp_only_layers or ()
    every = range(source.decoder_sparse_step - 1, source.num_hidden_layers, source.decoder_sparse_step)
    return [index for index in every if index not in dense]


def sigmoid_experts(source: SourceOptions, layers: list[int], num_experts: int, **options: Any) -> Fields | None:
    """Returns `moe` for DeepSeek-V3's router, or None if no layer is sparse."""
    moe = {
        "layers": layers,
        "num_experts": num_experts,
        "top_k": source.num_experts_per_tok,
        "intermediate_size": source.moe_intermediate_size,
        "normalize": bool(source.norm_topk_prob),
        "scoring": "sigmoid",
        "correction_bias": True,
        "num_groups": source.n_group,
        "top_groups": source.topk_group,
        "routed_scale": source.routed_scaling_factor,
    }
    return moe | options if layers and num_experts else None


def step_size_fields(source: SourceOptions) -> Fields:
    """Returns the range from which a Mamba layer draws its initial step sizes."""
    return {"dt_min": source.time_step_min, "dt_max": source.time_step_max, "dt_init_floor": source.time_step_floor}


def mamba_expansion(inner_size: int, hidden_size: int) -> float:
    """Returns the `expand` that gives `inner_size` although `Mamba2` rounds its product down."""
    expand = inner_size / hidden_size
    return expand if int(expand * hidden_size) == inner_size else math.nextafter(expand, math.inf)
