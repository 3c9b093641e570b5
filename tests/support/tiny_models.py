"""Tiny models whose outputs depend strongly on their whole history, so that a lost or doubled token shows."""

import pytest
import torch

from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM

VOCABULARY = 100
EXACT = 2e-5  # float32, summed in another order
# The tests say `past_key_values`, which every release accepts and the newest deprecate.
OLD_CACHE_KEYWORD = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated:FutureWarning")
SOFTMAX = {"num_heads": 4, "num_kv_heads": 2}
VARIANTS = {
    "recurrent": {},
    "hybrid": {
        "num_hidden_layers": 3,
        "attn": [{"layers": [0], "window_size": 8, **SOFTMAX}, {"layers": [2], "qkv_bias": True, **SOFTMAX}],
    },
    "attnres": {"attnres_block_size": 4, "num_hidden_layers": 3, "num_v_heads": 4, "use_gate": False},
    "softmax": {"attn": {"layers": [0, 1], **SOFTMAX}},
}


def tiny_config(variant="recurrent", **changes):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_heads": 2, "head_dim": 16, "expand_v": 1}
    rest = {"intermediate_size": 64, "vocab_size": VOCABULARY, "initializer_range": 0.15, "eos_token_id": None}
    return GatedDeltaNetConfig(**{**sizes, **rest, **VARIANTS[variant], **changes})


def tiny_model(variant="recurrent", **changes):
    model = GatedDeltaNetForCausalLM(tiny_config(variant, **changes)).eval()
    model.generation_config.pad_token_id = 0
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-3, -1)
            elif name.endswith(("proj.bias", "res_proj.weight", "conv1d.weight")):
                parameter.normal_(0, 0.4)
    return model


def tokens(rows, length, device="cpu"):
    return torch.randint(3, VOCABULARY, (rows, length), device=device)


def left_mask(lengths, width, device="cpu"):
    return (torch.arange(width, 0, -1) <= torch.tensor(lengths)[:, None]).long().to(device)


@torch.no_grad()
def uncached(model, ids):
    """The logits of one plain pass."""
    return model(ids, use_cache=False).logits
