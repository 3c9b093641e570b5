"""A control for experiments: DeltaNet without the delta rule's correction, so that S <- S + beta k v^T."""

from torch import Tensor

from fla.layers.delta_net import DeltaNet
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.decoder import Decoder
from fla.models.delta_net import DeltaNetConfig
from fla.modules.l2norm import l2norm
from fla.ops.linear_attn import LINEAR_ATTN
from fla.state.protocol import MixerState


class Additive(DeltaNet):
    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        q, k = (l2norm(q), l2norm(k)) if self.qk_norm == "l2" else (q, k)
        v = v * self.b_proj(x).sigmoid()[..., None] if self.use_beta else v
        return self.output(state.recur(LINEAR_ATTN, q, k, v, normalize=False), x)


class AdditiveConfig(DeltaNetConfig):
    model_type = "additive"
    lacks = ("allow_neg_eigval",)


class AdditiveBlock(Block):
    def build_mixer(self, config: AdditiveConfig, layer_idx: int) -> Additive:
        return config.build(Additive, layer_idx)


class AdditiveModel(Decoder):
    config_class = AdditiveConfig
    block_class = AdditiveBlock


@register
class AdditiveForCausalLM(CausalLM):
    model_class = AdditiveModel
