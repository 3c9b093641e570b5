"""Tiny hybrids of transformers, with sizes that all differ, and each beside a patched copy."""

import copy
import importlib.util

import pytest
import torch
import transformers

import fla

RELEASE = tuple(int(part) for part in transformers.__version__.split(".")[:2])
IMAGE, VISION_START = 90, 92
TEXT = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.1,
}
GATED_DELTA = {
    "head_dim": 24,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "layer_types": ["linear_attention", "full_attention"],
}
EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 20,
}
INDEXER = {"indexer_n_heads": 9, "indexer_head_dim": 24, "indexer_budget": 8, "hc_count": 2, "hc_lowrank": 6}
QWEN4 = GATED_DELTA | INDEXER | {"layer_types": ["linear_attention", "indexed_attention"]}
NGRAMS = {"ple_layer_ids": [1], "eos_token_id": 2, "ngram_vocab_size_base": 50, "heads_per_ngram": 2}
KDA = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 20,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 6,
    "linear_head_dim": 12,
    "linear_num_heads": 3,
    "layer_types": ["linear_attention", "full_attention"],
    "mlp_layer_types": ["dense", "sparse"],
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 12, "mamba_n_groups": 2, "mamba_chunk_size": 16}
CONVOLUTION = {"layer_types": ["conv", "full_attention"], "conv_bias": True}
HYBRIDS = {
    "qwen3_5_text": GATED_DELTA,
    "qwen3_5_moe_text": GATED_DELTA | EXPERTS,
    "qwen3_next": GATED_DELTA | EXPERTS,
    "olmo_hybrid": GATED_DELTA | {"head_dim": 8, "linear_allow_neg_eigval": True},
    "lara_mini": GATED_DELTA
    | EXPERTS
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "sliding_attention", "full_attention"],
        "sliding_window": 5,
    },
    "qwen4_text": QWEN4 | {"output_gate_type": "sigmoid"},
    "qwen4_moe_text": QWEN4 | EXPERTS | NGRAMS,
    "qwen4_exp_text": QWEN4
    | EXPERTS
    | NGRAMS
    | {"indexer_kv_heads": 1, "indexer_compress_ratio": 4, "layer_types": GATED_DELTA["layer_types"]},
    "kimi_linear": KDA,
    "bailing_hybrid": {k: v for k, v in KDA.items() if not k.startswith("linear_")}
    | {"head_dim": 12, "num_mtp_layers": 0},
    "glm5_next": {name: value for name, value in KDA.items() if name != "num_local_experts"}
    | {"qk_rope_head_dim": 0, "q_lora_rank": 10, "n_routed_experts": 6, "hc_mult": 2, "swiglu_limit": 0.5}
    | {"index_topk": 8, "index_kpool": 2, "index_head_dim": 8, "index_n_heads": 9}
    | {  # the last layer reuses the keys that the one before has chosen
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "full_attention"],
        "mlp_layer_types": ["dense", "sparse", "dense"],
        "indexer_types": ["full", "full", "shared"],
    },
    "mamba2": {"num_heads": 8, "head_dim": 8, "state_size": 12, "n_groups": 2, "chunk_size": 16},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "granitemoehybrid": MAMBA
    | {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 3,
        "shared_intermediate_size": 20,
        "attention_multiplier": 0.5,
    },
    "falcon_h1": MAMBA
    | {
        "mamba_d_ssm": 64,
        "ssm_in_multiplier": 1.5,
        "ssm_multipliers": [0.5, 2.0, 1.5, 0.7, 1.2],
        "mamba_rms_norm": True,
    },
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "moe"],
        "num_hidden_layers": 3,
        "head_dim": 24,
        "mamba_num_heads": 6,
        "mamba_head_dim": 8,
        "ssm_state_size": 12,
        "n_groups": 2,
        "chunk_size": 32,  # as for zamba2
        "n_routed_experts": 3,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 20,
    },
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid"],
        "num_key_value_heads": 4,
        "mamba_d_state": 12,
        "chunk_size": 32,  # older releases are wrong from the second chunk on
        "use_mem_rope": True,
    },
    "lfm2": CONVOLUTION,
    "lfm2_moe": CONVOLUTION
    | {"num_dense_layers": 1, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "lfm3": CONVOLUTION | {"head_dim": 24, "layer_types": ["conv", "sliding_attention"], "sliding_window": 5},
}
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 32,
}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2]}


def tiny_hybrid(kind, **changes):
    """`kind` is one of `HYBRIDS`, "qwen3_5" for the model with vision, or any other with its fields in `changes`."""
    if not importlib.util.find_spec(f"transformers.models.{kind.removesuffix('_text')}"):
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    torch.manual_seed(0)
    if kind == "qwen3_5":
        config = transformers.AutoConfig.for_model(
            kind,
            text_config=TEXT | GATED_DELTA | {"rope_parameters": ROPE},
            vision_config=VISION | {"num_position_embeddings": 16},
            image_token_id=IMAGE,
            video_token_id=91,
            vision_start_token_id=VISION_START,
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    elif kind == "glm5_next":  # it has no class for text alone
        config = transformers.AutoConfig.for_model(kind, text_config=TEXT | HYBRIDS[kind], vision_config=VISION)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(kind, **TEXT | HYBRIDS.get(kind, {}) | changes)
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-3, -1)  # the initial decay is so fast that a lost state would not show
        elif name.endswith("dt_bias"):
            parameter.data.uniform_(-1, 1)
        elif parameter.ndim == 1 or "conv" in name.split(".")[-2]:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.train()


def pair(kind, device="cpu", **changes):
    plain = tiny_hybrid(kind, **changes).to(device)
    return plain, fla.patch(copy.deepcopy(plain))


def tokens(*shape):
    return torch.randint(3, 80, shape)


def named_gradients(model, loss):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return dict(zip(trained, torch.autograd.grad(loss, list(trained.values()), materialize_grads=True), strict=True))
