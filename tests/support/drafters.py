"""Draft models and MTP heads that are right some of the time."""

import copy

import torch

import fla

QWEN = {
    **{"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 24, "eos_token_id": None},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "initializer_range": 0.1},
    **{"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "layer_types": ["linear_attention", "full_attention"],
}


@torch.no_grad()
def draft_of(model, drafts=4):
    """A model that agrees with `model` on some tokens."""
    draft = copy.deepcopy(model)
    draft.lm_head.weight = torch.nn.Parameter(draft.lm_head.weight + 0.05 * torch.randn_like(draft.lm_head.weight))
    draft.generation_config.update(num_assistant_tokens=drafts, assistant_confidence_threshold=0.0)
    return draft


class TheirHead(torch.nn.Module):
    """An MTP head under a checkpoint's names, made of the modules of transformers' `model`."""

    def __init__(self, model):
        super().__init__()
        width = model.config.hidden_size
        self.layers = torch.nn.ModuleList([copy.deepcopy(model.model.layers[1])])
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            self.add_module(name, copy.deepcopy(model.model.norm))
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.normal_(0, 0.1)
            self.fc.weight[:, :width] += 2 * torch.eye(width)  # so that it often guesses what the model says

    def forward(self, model, ids, hidden_before):
        embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(ids))
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden_before)], -1))
        positions = torch.arange(ids.shape[1])[None]
        is_multimodal = model.config.model_type != "qwen3_next"  # then a position has three axes
        rotary = model.model.rotary_emb(x, positions.expand(3, 1, -1) if is_multimodal else positions)
        mask = torch.full((ids.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        return self.norm(self.layers[0](x, position_embeddings=rotary, attention_mask=mask))


def qwen_with_mtp(folder, experts=False):
    """Returns our model, converted from a checkpoint with an MTP head, and transformers' model and head."""
    import pytest
    from safetensors.torch import load_file, save_file

    transformers = pytest.importorskip("transformers", minversion="5.17")
    if experts:
        sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        config = transformers.Qwen3NextConfig(**QWEN, **sizes, shared_expert_intermediate_size=16)
        theirs = transformers.Qwen3NextForCausalLM(config).eval()
    else:
        theirs = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**QWEN)).eval()
    with torch.no_grad():
        theirs.model.embed_tokens.weight *= 12
    head = TheirHead(theirs).eval()
    tensors = {f"mtp.{name}": x for name, x in head.state_dict().items()}
    if experts:  # as Qwen3-Next stores them
        prefix = "mtp.layers.0.mlp.experts"
        pairs = zip(tensors.pop(f"{prefix}.gate_up_proj"), tensors.pop(f"{prefix}.down_proj"), strict=True)
        for index, (gate_up, down) in enumerate(pairs):
            parts = zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True)
            tensors |= {f"{prefix}.{index}.{name}_proj.weight": x.clone() for name, x in parts}
    theirs.save_pretrained(folder)
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors", {"format": "pt"})
    ours = fla.from_transformers(folder).eval()
    ours.generation_config.pad_token_id = 0
    return ours, theirs, head
