"""Tiny models of transformers, and a batch for each."""

import pytest
import torch
import transformers

IMAGE = 90
TEXT = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "output_router_logits": True}
LINEAR = {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "shared_expert_intermediate_size": 16,
}
LANGUAGE = {
    "llama": {},
    "phi3": {"partial_rotary_factor": 0.5},
    "gemma3_text": {"final_logit_softcapping": 2.0},
    "qwen3_moe": EXPERTS,
    "qwen3_next": EXPERTS | LINEAR,
}
OTHERS = {
    "cohere": {},
    "granite": {"logits_scaling": 4.0},
    "glm4": {},
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 48},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
}
GRID = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2, "out_hidden_size": 32}
TILES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 4, "patch_size": 2}
MARKS = {"image_token_id": IMAGE, "video_token_id": 91}


def rope(*sections):
    return {"rope_scaling": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


DEEPSTACK = GRID | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
MLLAMA = TILES | {
    "attention_heads": 2,
    "num_global_layers": 1,
    "intermediate_layers_indices": [0],
    "vision_output_dim": 32,
}
VISION = {  # the text config, the vision config, and the rest
    "qwen3_vl": (rope(4, 2, 2), DEEPSTACK, MARKS | {"vision_start_token_id": 92}),
    "qwen3_vl_moe": (rope(4, 2, 2) | EXPERTS, DEEPSTACK, MARKS | {"vision_start_token_id": 92}),
    "glm4v": (rope(4, 2, 2), GRID | {"image_size": 8}, MARKS),
    "gemma3": ({}, TILES | {"num_attention_heads": 2}, {"image_token_index": IMAGE, "mm_tokens_per_image": 4}),
    "mllama": (
        {"cross_attention_layers": [1], "rope_scaling": {"rope_type": "default", "rope_theta": 1e4}},
        MLLAMA,
        {"image_token_index": IMAGE},
    ),
}


def tiny_transformers_model(kind, **changes):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {kind}")
    if kind in VISION:
        text, vision, rest = VISION[kind]
        config = transformers.AutoConfig.for_model(kind, text_config=TEXT | text, vision_config=vision, **rest)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(kind, **TEXT | (LANGUAGE | OTHERS).get(kind, {}) | changes)
        model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():  # norms that are not the identity, and open gates
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.train()


def batch(kind="llama", device="cpu"):
    ids, extra = torch.randint(3, 80, (2, 10)), {}
    if kind in VISION:
        ids[:, 1], ids[:, 2:6] = 92, IMAGE
        extra = {"pixel_values": torch.randn(32, 24), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
        if int(transformers.__version__[0]) > 4:
            extra["mm_token_type_ids"] = (ids == IMAGE).long()
    if kind == "gemma3":
        extra = {"pixel_values": torch.randn(2, 3, 4, 4), "token_type_ids": (ids == IMAGE).long()}
    if kind == "mllama":
        ones = {"aspect_ratio_ids": (2, 1), "aspect_ratio_mask": (2, 1, 4), "cross_attention_mask": (2, 10, 1, 4)}
        extra = {name: torch.ones(shape, dtype=torch.long) for name, shape in ones.items()}
        extra["pixel_values"] = torch.randn(2, 1, 4, 3, 4, 4)
    inputs = {"input_ids": ids, "labels": ids.masked_fill(ids > 70, -100), **extra}
    return {name: x.to(device) for name, x in inputs.items()}


def gradients(model, loss):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, trained, materialize_grads=True)])
