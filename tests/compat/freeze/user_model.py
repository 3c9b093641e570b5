"""A user's model, written against docs/new-model.md of commit 9f4f216. Later commits must run it as it is.

It uses every method of `state` and every hook that the page names, and a recurrence whose state is a nested dict.
"""

import torch
import torch.nn.functional as F
from fla.models.block import Block
from fla.models.causal_lm import CausalLM, register
from fla.models.config import DecoderConfig
from fla.models.decoder import Decoder
from fla.ops.recurrence import Recurrence
from torch import nn

from fla.layers import Mixer
from fla.modules import GatedMLP, LayerNorm, ShortConvolution
from fla.ops.simple_gla import chunk_simple_gla


def two_speeds(q, k, v, g, initial_state=None, output_final_state=False, cu_seqlens=None):
    """The sum of a memory that fades at the rate g and one that fades at a quarter of it."""
    old = initial_state or {"fast": None, "slow": [None]}
    shared = {"output_final_state": True, "cu_seqlens": cu_seqlens}
    o_fast, fast = chunk_simple_gla(q, k, v, g, initial_state=old["fast"], **shared)
    o_slow, slow = chunk_simple_gla(q, k, v, g / 4, initial_state=old["slow"][0], **shared)
    return o_fast + o_slow, {"fast": fast, "slow": [slow]} if output_final_state else None


TWO_SPEEDS = Recurrence(chunk=two_speeds, step=None, recurrent=two_speeds, keys=("recurrent_state",))


def sigmoid_attention(q, k, v, first=None):
    keys = torch.arange(k.shape[1], device=k.device)
    visible = keys <= keys[k.shape[1] - q.shape[1] :, None]
    if first is not None:
        visible = visible & (keys >= torch.as_tensor(first, device=k.device)[:, None, None, None])
    return torch.einsum("nhqk,nkhd->nqhd", torch.einsum("nqhd,nkhd->nhqk", q, k).sigmoid() * visible, v)


class ProjectingMixer(Mixer):
    def __init__(self, hidden_size, num_heads, layer_idx=None):
        super().__init__(layer_idx)
        self.num_heads = num_heads
        self.qkv_proj = nn.Linear(hidden_size, 3 * hidden_size, bias=False)
        self.o_proj = nn.Linear(hidden_size, hidden_size, bias=False)

    def heads(self, qkv):
        return qkv.unflatten(-1, (3, self.num_heads, -1)).unbind(-3)


class TwoSpeeds(ProjectingMixer):
    no_weight_decay = ("memory",)

    def __init__(self, hidden_size, num_heads, conv_size, layer_idx=None):
        super().__init__(hidden_size, num_heads, layer_idx)
        self.conv = ShortConvolution(3 * hidden_size, conv_size)
        self.f_proj = nn.Linear(hidden_size, num_heads, bias=False)
        self.memory = nn.Parameter(torch.empty(num_heads))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.uniform_(self.memory, 2, 5)

    def mix(self, x, state):
        q, k, v = self.heads(state.conv(self.conv, self.qkv_proj(x)))
        o = state.recur(TWO_SPEEDS, q, k, v, g=F.logsigmoid(self.f_proj(x).float() + self.memory))
        return self.o_proj(o.flatten(-2))


class WindowAttention(ProjectingMixer):
    def mix(self, x, state):
        q, k, v = self.heads(self.qkv_proj(x + state.positions(x)[..., None].to(x.dtype).sin()))
        return self.o_proj(state.attend(q, k, v, 5).flatten(-2))


class SigmoidAttention(ProjectingMixer):
    replayable = False

    def mix(self, x, state):
        q, k, v = self.heads(self.qkv_proj(x))
        return self.o_proj(state.attend_with(sigmoid_attention, (q,), (k, v), None).flatten(-2))


class UserConfig(DecoderConfig):
    model_type = "user_of_9f4f216"
    lacks = ("attnres_block_size",)
    num_heads: int = 2
    conv_size: int = 3

    def check(self):
        super().check()
        if self.hidden_size % self.num_heads:
            raise ValueError("`num_heads` must divide `hidden_size`")


class UserBlock(Block):
    names = ("ln1", "mixer", "ln2", "ffn")

    @staticmethod
    def build_norm(config):
        return LayerNorm(config.hidden_size, eps=config.norm_eps, bias=True)

    def build_mixer(self, config, layer_idx):
        return config.build((TwoSpeeds, WindowAttention, SigmoidAttention)[layer_idx % 3], layer_idx)

    def build_mlp(self, config, layer_idx):
        return GatedMLP(config.hidden_size, intermediate_size=config.intermediate_size // 2)

    def transform(self, x, call):
        return x + call.run(self.mixer, self.ln1(x), True) + call.run(self.ffn, self.ln2(x))


class UserModel(Decoder):
    config_class = UserConfig
    block_class = UserBlock
    norm_name = "ln_out"

    def build_layers(self, config):
        self.layers = nn.ModuleList(UserBlock(config, index) for index in range(config.num_hidden_layers))

    def run_layers(self, flow):
        for block in self.layers:
            flow.through(block)
            flow.x = 0.9 * flow.x


@register
class UserForCausalLM(CausalLM):
    model_class = UserModel
