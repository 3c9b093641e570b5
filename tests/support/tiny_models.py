"""Tiny models whose outputs depend strongly on their whole history, so that a lost or doubled token shows."""

import pytest
import torch
import torch.nn.functional as F

from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM

VOCABULARY = 100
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


def gradients(model, ids, **keywords):
    model.train().zero_grad()
    torch.manual_seed(1)
    model(ids, labels=ids, **keywords).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@torch.no_grad()
def in_pieces(model, ids, sizes, mask=None):
    cache, logits, seen = None, [], 0
    for piece in ids.split(sizes, 1):
        seen += piece.shape[1]
        output = model(piece, None if mask is None else mask[:, :seen], past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        logits.append(output.logits)
    assert cache.get_seq_length() == seen
    return torch.cat(logits, 1)


def assert_fresh(model):
    for name, parameter in model.named_parameters():
        values = parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
        if name.endswith("A_log"):
            assert values.exp().min() > 0 and 8 < values.exp().max() <= 16 and values.std() > 0.3
        elif name.endswith("dt_bias"):
            assert 0.99e-3 <= F.softplus(values).min() < 0.01 < F.softplus(values).max() <= 0.101
        elif name.endswith(("bias", "res_proj.weight", "norm.weight")):
            assert (values == ("norm" in name)).all(), name
        else:
            assert 0.017 < values.std() < 0.023, name
        assert hasattr(parameter, "_no_weight_decay") == name.endswith(("A_log", "dt_bias")), name


def wide_config(**changes):
    return tiny_config("hybrid", num_heads=32, attnres_block_size=2, initializer_range=0.02, **changes)
