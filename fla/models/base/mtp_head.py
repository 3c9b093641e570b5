"""The multi-token-prediction head of Qwen3-Next and Qwen3.5, built from the tensors that a converted model keeps."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from fla.layers.attn import Attention
from fla.models.base.block import Block
from fla.models.base.decoder import Flow
from fla.models.base.kept_tensors import MTP_PREFIX
from fla.modules.convolution import ShortConvolution
from fla.runtime.drafters import ShiftedLayers
from fla.state.batch import Batch
from fla.state.protocol import StateProvider

_RENAMES = {
    r"^layers\.0\.": "block.",
    r"\.input_layernorm\.": ".attn_norm.",
    r"\.post_attention_layernorm\.": ".mlp_norm.",
    r"\.self_attn\.": ".attn.",
    r"\.gate\.": ".router.",
    r"\.shared_expert_gate\.": ".shared_gate.",
    r"\.shared_expert\.": ".shared.",
}


class MTPHead(nn.Module):
    """One attention block on each token's embedding and the model's hidden state before it.

    The model's head turns its output into logits for the token after. The first token of a sequence has a hidden
    state of zeros before it, which makes the states of a prefix independent of what follows.
    """

    def __init__(self, like: Block) -> None:
        super().__init__()
        config, width = like.config, like.config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = like.build_norm(config), like.build_norm(config)
        self.delay = ShortConvolution(width, 2, activation=None)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.block = type(like)(config, like.layer_idx)
        self.norm = like.build_norm(config)

    def forward(self, embedded: Tensor, hidden: Tensor | None, batch: Batch, states: StateProvider) -> Tensor:
        """All are [B, T, D]. The delay keeps its state in layer 0 of `states`, and the block in layer 1."""
        state = states.open_layer(0, batch, True)
        hidden = torch.zeros_like(embedded) if hidden is None else hidden.to(embedded.dtype)
        before = state.conv(self.delay, hidden, alone=True)
        state.commit()
        x = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(before)], -1))
        flow = Flow(x, batch, ShiftedLayers(states, 1 - self.block.layer_idx), True)
        flow.through(self.block)
        return self.norm(flow.x)


def mtp_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name.removeprefix(MTP_PREFIX): x for name, x in model.named_buffers() if name.startswith(MTP_PREFIX)}


def build_mtp_head(model: Any) -> MTPHead:
    """Shares the kept tensors, except those that the checkpoint lays out differently: q with its gate, and experts."""
    kept = mtp_tensors(model)
    if not kept:
        raise ValueError("this model has no MTP head: `fla.from_transformers` keeps one if the checkpoint has it")
    blocks = [block for block in model.get_decoder().modules() if isinstance(block, Block) and block.has_mixer]
    attending = [block for block in blocks if type(block.mixer_parts()[1]) is Attention]
    if "fc.weight" not in kept or not attending:
        raise NotImplementedError("only the MTP heads of Qwen3-Next and Qwen3.5 can be run")
    with torch.device("meta"):
        head = MTPHead(attending[-1])
    weights = _in_our_layout(kept, head.block.mixer_parts()[1])
    weights["delay.weight"] = kept["fc.weight"].new_tensor([1, 0]).repeat(head.fc.out_features, 1, 1)
    wanted, found = ({name: list(x.shape) for name, x in part.items()} for part in (head.state_dict(), weights))
    if wanted != found:
        name = min(name for name in wanted | found if wanted.get(name) != found.get(name))
        raise NotImplementedError(
            f"the MTP head is not one of Qwen3-Next or Qwen3.5: its `{name}` is {found.get(name, 'missing')}, "
            f"where {wanted.get(name, 'none')} was expected"
        )
    head.load_state_dict(weights, assign=True)
    return head.requires_grad_(False).eval()


def _in_our_layout(kept: dict[str, Tensor], attention: Attention) -> dict[str, Tensor]:
    weights = {}
    for name, x in kept.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = x
    joined = weights.get("block.attn.q_proj.weight")
    if joined is not None and attention.g_proj is not None and len(joined) == 2 * attention.q_dim:
        q, gate = joined.unflatten(0, (-1, 2, attention.head_dim)).unbind(1)
        weights |= {"block.attn.q_proj.weight": q.flatten(0, 1), "block.attn.g_proj.weight": gate.flatten(0, 1)}
    experts: list[list[Tensor]] = []
    while True:  # some checkpoints store each expert apart
        names = [f"block.mlp.experts.{len(experts)}.{part}_proj.weight" for part in ("gate", "up", "down")]
        if not all(name in weights for name in names):
            break
        experts.append([weights.pop(name) for name in names])
    if experts:
        weights["block.mlp.experts.gate_up_proj"] = torch.stack([torch.cat([gate, up]) for gate, up, _ in experts])
        weights["block.mlp.experts.down_proj"] = torch.stack([down for _, _, down in experts])
    return weights
