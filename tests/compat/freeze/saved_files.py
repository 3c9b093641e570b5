"""Tiny checkpoints and caches, and the logits with which the release continued from them."""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from fla import models
from tests.compat.freeze.user_model import UserForCausalLM
from tests.support.goldens import GOLDENS, load_golden

PROMPT, VOCABULARY = 13, 24
PIECES = [1, 4, 1, 1]  # the calls after the prompt, in tokens
GOLDEN_POSITIONS = slice(24, None, 25)
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "vocab_size": VOCABULARY, "initializer_range": 0.2}
MLP = {"intermediate_size": 16}
DELTA = {"num_heads": 2, "head_dim": 8, "expand_v": 1, **MLP}
WINDOW_AND_FULL = {
    "num_hidden_layers": 3,
    "attn": [
        {"layers": [0], "num_heads": 2, "num_kv_heads": 1, "window_size": 6},
        {"layers": [2], "num_heads": 2, "qkv_bias": True},
    ],
}
EXPERTS = {
    "moe": {"layers": [1], "num_experts": 4, "top_k": 2, "intermediate_size": 8, "shared_size": 8}
    | {"scoring": "sigmoid", "correction_bias": True},
    "attn_options": [{"qk_norm": True, "use_output_gate": True}, {"layers": [0], "window_size": 6, "rotary_dim": 4}],
}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "qk_head_dim": 12}
RANKS = {f"{name}_low_rank_dim": 4 for name in ("decay", "gate", "a", "v")}

# Name: the class, its config, and the pads that lead the first sequence.
CASES = {
    "recurrent": (models.GatedDeltaNetForCausalLM, DELTA, 0),
    "hybrid_window": (models.GatedDeltaNetForCausalLM, DELTA | WINDOW_AND_FULL, 0),
    "hybrid_padded": (models.GatedDeltaNetForCausalLM, DELTA | WINDOW_AND_FULL, 9),
    "moe": (models.TransformerForCausalLM, {"num_heads": 2, **MLP, **EXPERTS}, 0),
    "mla": (models.MLAForCausalLM, {"num_heads": 2, "v_head_dim": 8, **LATENT, **MLP}, 3),
    "mamba2": (models.Mamba2ForCausalLM, {"head_dim": 8, "state_size": 8}, 0),
    "rwkv7": (models.RWKV7ForCausalLM, {"head_dim": 8, **RANKS, **MLP}, 0),
    "forgetting": (models.ForgettingTransformerForCausalLM, {"num_heads": 2, **MLP}, 3),
    "custom_state": (UserForCausalLM, {"num_hidden_layers": 3, **MLP}, 3),
}


@torch.no_grad()
def continue_from(cache, model, ids, mask):
    """The logits of the tokens after the prompt."""
    logits, seen = [], PROMPT
    for piece in ids[:, PROMPT:].split(PIECES, 1):
        seen += piece.shape[1]
        logits.append(model(piece, attention_mask=mask[:, :seen], past_key_values=cache, use_cache=True).logits)
    return torch.cat(logits, 1)


@torch.no_grad()
def save_all(folder):
    for name, (model_class, fields, pads) in CASES.items():
        torch.manual_seed(0)
        model = model_class(model_class.config_class(**SIZES | fields)).eval()
        for key, tensor in model.state_dict().items():  # no tensor keeps its initial value, and decays are slow
            tensor.uniform_(-3, -1) if "A_log" in key else tensor.add_(torch.randn_like(tensor), alpha=0.1)
        ids = torch.randint(3, VOCABULARY, (2, PROMPT + sum(PIECES)))
        mask = torch.ones_like(ids)
        mask[0, :pads] = 0
        output = model(ids[:, :PROMPT], attention_mask=mask[:, :PROMPT], use_cache=True)
        model.save_pretrained(folder / name)
        output.past_key_values.save(folder / name / "cache.safetensors")
        logits = torch.cat([output.logits, continue_from(output.past_key_values, model, ids, mask)], 1)
        save_file({"ids": ids, "mask": mask, "logits": logits}, folder / name / "expected.safetensors")


@torch.no_grad()
def save_golden_logits(path):
    """Some logits of each golden checkpoint, computed in float64."""
    logits = {}
    for name in GOLDENS:
        with tempfile.TemporaryDirectory() as folder:
            model, ids, _ = load_golden(name, Path(folder))
            logits[name] = model.double()(ids).logits[:, GOLDEN_POSITIONS].float().contiguous()
    save_file(logits, path)
