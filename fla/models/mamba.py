"""Mamba (Gu and Dao, 2023): a stack of `Mamba` mixers, with no MLP."""

from fla.layers.mamba import Mamba, step_rank
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.mamba import Backbone, BackboneBlock, BackboneConfig

__all__ = ["MambaBlock", "MambaConfig", "MambaForCausalLM", "MambaModel"]


class MambaConfig(BackboneConfig):
    model_type = "mamba"
    field_order = """
        vocab_size hidden_size state_size num_hidden_layers norm_eps pad_token_id bos_token_id eos_token_id expand
        conv_kernel use_bias use_conv_bias hidden_act initializer_range residual_in_fp32 dt_rank dt_scale dt_min dt_max
        dt_init_scheme dt_init_floor rescale_prenorm_residual use_cache fuse_norm fuse_cross_entropy
        fuse_linear_cross_entropy use_l2warp tie_word_embeddings
    """

    conv_kernel: int = 4
    use_conv_bias: bool = True
    dt_rank: int | str = "auto"
    dt_scale: float = 1.0
    dt_min: float = 0.001
    dt_max: float = 0.1
    dt_init_scheme: str = "random"
    dt_init_floor: float = 1e-4

    def check(self) -> None:
        super().check()
        self.intermediate_size = self.intermediate_size or int(self.expand * self.hidden_size)
        self.dt_rank = step_rank("dt_rank", self.dt_rank, self.hidden_size)


class MambaBlock(BackboneBlock):
    def build_mixer(self, config: MambaConfig, layer_idx: int) -> Mamba:
        return config.build(Mamba, layer_idx, dt_init=config.dt_init_scheme)


class MambaModel(Backbone):
    config_class = MambaConfig
    block_class = MambaBlock


@register
class MambaForCausalLM(CausalLM):
    model_class = MambaModel
