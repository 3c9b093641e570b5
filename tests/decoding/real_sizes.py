"""Models with the widths of real checkpoints, for the GPU tests and for compiling ahead of time."""

import torch

from fla import models

QWEN = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_heads": 16,
    "head_dim": 128,
    "expand_v": 1,
    "zero_centered_norm": True,
}
QWEN_ATTENTION = {
    "head_dim": 256,
    "qk_norm": True,
    "qk_norm_kind": "zero_centered",
    "rotary_dim": 64,
    "use_output_gate": True,
}
EXPERTS = {"num_experts": 64, "top_k": 8, "intermediate_size": 512, "shared_size": 512, "shared_gate": True}
WIDTHS = {"hidden_size": 1024, "intermediate_size": 3584}
SIZES: dict[str, tuple[str, dict]] = {  # typed, since a benchmark imports it
    "qwen": ("GatedDeltaNet", QWEN),
    "experts": ("GatedDeltaNet", QWEN | {"moe": EXPERTS}),
    "kda": ("KDA", WIDTHS | {"num_heads": 16, "head_dim": 128}),
    "gla": ("GLA", WIDTHS | {"num_heads": 4}),
    "mamba2": ("Mamba2", {"hidden_size": 1024}),
    "rwkv7": ("RWKV7", {"hidden_size": 1024}),
}


def real_model(name, device, dtype=torch.bfloat16, layers=2, vocabulary=1024, **changes):
    """Its weights keep the activations near 1, and its decays are slow, so that errors in a state add up."""
    kind, fields = SIZES[name]
    if name == "qwen":
        softmax = list(range(min(layers, 4) - 1, layers, 4))
        fields = fields | {
            "attn": {"layers": softmax, "num_heads": 8, "num_kv_heads": 2},
            "attn_options": QWEN_ATTENTION,
        }
    config = getattr(models, f"{kind}Config")(num_hidden_layers=layers, vocab_size=vocabulary, **fields | changes)
    with torch.device("meta"):
        model = getattr(models, f"{kind}ForCausalLM")(config).to(dtype)
    model = model.to_empty(device=device).eval().requires_grad_(False)
    for key, x in model.named_parameters():
        if key.endswith(("A_log", "w_lora.lora.2.bias")):
            x.uniform_(-7, -2)
        elif "norm" in key or x.squeeze().ndim == 1:
            x.uniform_(0.2, 0.8)
        else:
            x.normal_(0, 1 if "embeddings" in key else x.shape[-1] ** -0.5)
    return model
