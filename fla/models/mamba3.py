"""Mamba-3 (Lahoti et al., 2026): a stack of `Mamba3` mixers, with no MLP."""

from fla.layers.mamba3 import Mamba3
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.mamba import Backbone, BackboneBlock, HeadsConfig

__all__ = ["Mamba3Block", "Mamba3Config", "Mamba3ForCausalLM", "Mamba3Model"]


class Mamba3Config(HeadsConfig):
    model_type = "mamba3"
    field_order = """
        head_dim vocab_size hidden_size state_size num_hidden_layers norm_eps pad_token_id bos_token_id eos_token_id
        expand n_groups use_bias rope_fraction A_floor is_outproj_norm is_mimo mimo_rank hidden_act initializer_range
        residual_in_fp32 dt_min dt_max dt_init_floor rescale_prenorm_residual use_cache chunk_size fuse_norm
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp tie_word_embeddings
    """

    rope_fraction: float = 0.5
    A_floor: float = 1e-4
    is_outproj_norm: bool = False
    is_mimo: bool = False
    mimo_rank: int = 4


class Mamba3Block(BackboneBlock):
    def build_mixer(self, config: Mamba3Config, layer_idx: int) -> Mamba3:
        return config.build(Mamba3, layer_idx)


class Mamba3Model(Backbone):
    config_class = Mamba3Config
    block_class = Mamba3Block


@register
class Mamba3ForCausalLM(CausalLM):
    model_class = Mamba3Model
