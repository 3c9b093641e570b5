"""Tiny models of transformers for each type that converts. Their sizes differ, so that no two can be confused."""

import copy
import inspect

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SIZES = {
    "vocab_size": 100,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "eos_token_id": None,
    "pad_token_id": 0,
    "rms_norm_eps": 1e-3,
    "max_position_embeddings": 128,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 32}
LOCAL, GLOBAL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
DELTA = {
    "layer_types": [LINEAR, GLOBAL, LINEAR],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 20,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_conv_kernel_dim": 3,
}
SHARED = {"shared_expert_intermediate_size": 24}
ROUTING = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
MULTIMODAL_ROPE = {
    "rope_type": "default",
    "rope_theta": 300.0,
    "partial_rotary_factor": 0.5,
    "mrope_section": [2, 1, 1],
}
KIMI = {
    **EXPERTS,
    **ROUTING,
    "layer_types": [LINEAR, GLOBAL, LINEAR],
    "num_key_value_heads": 4,
    "linear_head_dim": 20,
    "linear_num_heads": 3,
    "linear_conv_kernel_dim": 3,
    "kv_lora_rank": 28,
    "qk_rope_head_dim": 6,
    "qk_nope_head_dim": 10,
    "v_head_dim": 12,
    "n_shared_experts": 2,
    "bos_token_id": 1,
}
NEMOTRON = {
    **ROUTING,
    "hybrid_override_pattern": "M-*EM",
    "num_hidden_layers": 5,
    "layer_norm_epsilon": 1e-3,
    "time_step_min": 1e-9,  # transformers 5.17 mistakes this initial value for a limit; 5.27 does not
    "mamba_num_heads": 10,
    "mamba_head_dim": 8,
    "ssm_state_size": 12,
    "n_groups": 2,
    "conv_kernel": 3,
    "chunk_size": 64,  # the PyTorch path of transformers 5.3 is wrong from the second chunk on
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 24,
}
GRANITE = {
    "layer_types": ["mamba", "attention", "mamba"],
    "head_dim": 12,
    "mamba_n_heads": 6,
    "mamba_d_state": 10,
    "mamba_d_conv": 3,
    "mamba_chunk_size": 16,
    "shared_intermediate_size": 40,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.4,
    "logits_scaling": 1.7,
    "num_experts_per_tok": 3,
}
MAMBA = {"state_size": 10, "conv_kernel": 3, "layer_norm_epsilon": 1e-3, "use_bias": True}
FALCON = {
    "mamba_d_ssm": 80,
    "mamba_n_heads": 10,
    "mamba_n_groups": 2,
    "mamba_d_state": 12,
    "mamba_d_conv": 3,
    "mamba_chunk_size": 16,
    "lm_head_multiplier": 0.8,
    "embedding_multiplier": 2.5,
    "mlp_multipliers": [0.7, 1.3],
    "key_multiplier": 0.6,
    "attention_in_multiplier": 1.2,
    "attention_out_multiplier": 0.9,
    "ssm_multipliers": [0.5, 0.65, 0.85, 1.15, 1.4],
    "ssm_in_multiplier": 1.1,
    "ssm_out_multiplier": 0.75,
}
QWEN4 = {
    **DELTA,
    "rope_parameters": MULTIMODAL_ROPE,
    "hc_count": 3,
    "hc_lowrank": 7,
    "indexer_n_heads": 13,  # enough that no two groups tie at a score of zero
    "indexer_head_dim": 10,
    "indexer_budget": 6,
    "indexer_compress_ratio": 3,
}
NGRAMS = {
    "ple_layer_ids": [1, 3],
    "eos_token_id": [7, 8],
    "ple_embed_dim": 30,
    "ple_conv_kernel_size": 3,
    "ngram_size": 4,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 40,
    "make_ngram_vocab_size_divisible_by": 16,
    "split_ngram_parts": 5,
    "seed": 11,
}
LFM = {"layer_types": ["conv", GLOBAL, "conv"], "block_multiple_of": 8, "norm_eps": 1e-3}
CASES = {
    "llama": {"tie_word_embeddings": True, "rope_theta": 500.0},
    "llama-linear": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "llama-llama3": {
        "rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCH},
    },
    "llama-yarn": {
        "rope_scaling": {"rope_type": "yarn", "mscale": 0.7, "mscale_all_dim": 1.2, "beta_fast": 4, **STRETCH},
    },
    "qwen3": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3-yarn": {"rope_scaling": {"type": "yarn", **STRETCH}},
    "qwen3_moe": {**EXPERTS, "mlp_only_layers": [1], "norm_topk_prob": True},
    "qwen3_moe-window": {**EXPERTS, "decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 8},
    "exaone_moe": {
        **EXPERTS,
        "sliding_window": 8,
        "layer_types": [LOCAL, GLOBAL, LOCAL],
        "n_group": 4,
        "topk_group": 2,
        "num_shared_experts": 2,
    },
    "exaone_moe-global": {**EXPERTS, "layer_types": [GLOBAL] * 3, "norm_topk_prob": False},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3_next": EXPERTS | DELTA | SHARED,
    "qwen3_5_text": DELTA | {"rope_parameters": MULTIMODAL_ROPE, "tie_word_embeddings": True},
    "qwen3_5_moe_text": EXPERTS | DELTA | SHARED | {"rope_parameters": MULTIMODAL_ROPE},
    "kimi_linear": KIMI,
    "kimi_linear-low-rank": KIMI | {"q_lora_rank": 14, "first_k_dense_replace": 3},
    "nemotron_h": NEMOTRON,
    "nemotron_h-latent": NEMOTRON | {"moe_latent_size": 32, "use_bias": True, "hybrid_override_pattern": "ME*-M"},
    "mamba": MAMBA | {"time_step_rank": 5},
    "mamba2": MAMBA | {"num_heads": 6, "n_groups": 1, "chunk_size": 16},
    "olmo_hybrid": DELTA,
    "olmo_hybrid-no-positions": DELTA | {"rope_parameters": {"rope_type": "default", "rope_theta": None}},
    "granitemoehybrid": GRANITE | {"tie_word_embeddings": True},
    "granitemoehybrid-dense": GRANITE | {"num_local_experts": 0, "position_embedding_type": "rope"},
    "falcon_h1": FALCON,
    "falcon_h1-norm": FALCON | {"mamba_rms_norm": True, "mamba_norm_before_gate": False},
    "qwen4_text": QWEN4 | {"output_gate_type": "sigmoid"},
    "qwen4_moe_text": QWEN4 | EXPERTS | SHARED | NGRAMS,
    "lfm2": LFM,
    "lfm2-bias": LFM | {"conv_bias": True, "block_auto_adjust_ff_dim": False},
}


def options_of(name, **changes):
    kind = name.partition("-")[0]
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {kind}")
    options = copy.deepcopy(SIZES | CASES.get(name, {}) | changes)
    if kind == "nemotron_h" and '"mlp"' not in inspect.getsource(CONFIG_MAPPING[kind]):  # its first releases have none
        options["hybrid_override_pattern"] = options["hybrid_override_pattern"].replace("-", "E")
    return options


def perturbed(model):
    for key, x in model.state_dict().items():
        if "A_log" in key:
            x.uniform_(-3, -1)
        elif x.is_floating_point():
            x.add_(torch.randn_like(x), alpha=0.1)
    return model.eval()


def original(name, **changes):
    config = AutoConfig.for_model(name.partition("-")[0], **options_of(name, **changes))
    model = perturbed(AutoModelForCausalLM.from_config(config))
    model.generation_config.eos_token_id = None  # n-grams need one in the config
    return model


def multimodal(kind):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
    vision |= {"patch_size": 2, "num_position_embeddings": 16}
    text = options_of(f"{kind}_text")
    tied = text.get("tie_word_embeddings", False)
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision, tie_word_embeddings=tied)
    return perturbed(AutoModelForImageTextToText.from_config(config))
