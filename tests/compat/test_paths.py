"""The import lines of code that was written for flash-linear-attention."""

from importlib import import_module

import pytest

from tests.support.processes import run_python

# Written out, not derived from the catalog: these are the lines in other people's code.
PROMISED = """
from fla.modules.conv.triton.ops import CausalConv1dFunction
from fla.modules.conv.causal_conv1d import causal_conv1d
from fla.modules.conv.short_conv import ShortConvolution
from fla.modules.conv import ShortConvolution, causal_conv1d, causal_conv1d_update
from fla.modules.convolution import ShortConvolution, causal_conv1d, causal_conv1d_update
from fla.modules.layernorm import RMSNorm, rms_norm
from fla.modules.fused_norm_gate import FusedRMSNormGated, FusedRMSNormSwishGate, rms_norm_gated
from fla.modules.activations import swiglu
from fla.modules.layernorm import GroupNorm, LayerNorm, group_norm, layer_norm
from fla.modules.layernorm_gated import LayerNormGated, RMSNormGated
from fla.modules.l2norm import L2Norm, l2_norm, l2norm
from fla.modules.l2warp import l2_warp
from fla.modules.token_shift import token_shift
from fla.modules.activations import ACT2FN
from fla.modules import GroupNorm, L2Norm, LayerNorm
from fla.modules.mlp import GatedMLP
from fla.modules import FusedRMSNormGated, FusedRMSNormSwishGate, GatedMLP, RMSNorm, RotaryEmbedding, ShortConvolution
from fla.ops.gated_delta_rule.chunk import chunk_gated_delta_rule
from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule
from fla.ops.gated_delta_rule.naive import naive_chunk_gated_delta_rule, naive_recurrent_gated_delta_rule
from fla.ops.gated_delta_rule.gate import fused_gdn_gate
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.ops import chunk_gated_delta_rule, chunk_gdn, fused_recurrent_gated_delta_rule, fused_recurrent_gdn
from fla.ops.gated_delta_rule.chunk import ChunkGatedDeltaRuleFunction
from fla.ops.gated_delta_rule.fused_recurrent import FusedRecurrentFunction
from fla.ops.kda.gate import fused_kda_gate
from fla.ops.kda import chunk_kda, fused_recurrent_kda
from fla.ops.simple_gla.chunk import chunk_simple_gla
from fla.ops.simple_gla.fused_recurrent import fused_recurrent_simple_gla
from fla.ops.simple_gla import chunk_simple_gla, fused_recurrent_simple_gla
from fla.ops.gated_delta_product import chunk_gated_delta_product
from fla.ops.utils.index import prepare_cu_seqlens_from_mask, prepare_lens_from_mask
from fla.ops.utils import prepare_cu_seqlens_from_mask, prepare_lens_from_mask
from fla.utils import tensor_cache
from fla.layers.utils import get_unpad_data, index_first_axis, pad_input
from fla.layers.gated_deltanet import GatedDeltaNet
from fla.layers.attn import Attention
from fla.layers import Attention, GatedDeltaNet, Mixer
from fla.models.gated_deltanet.configuration_gated_deltanet import GatedDeltaNetConfig
from fla.models.gated_deltanet.modeling_gated_deltanet import GatedDeltaNetForCausalLM, GatedDeltaNetModel
from fla.models.gated_deltanet import GatedDeltaNetConfig, GatedDeltaNetForCausalLM, GatedDeltaNetModel
from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM, GatedDeltaNetModel
from fla.models.cache_utils import Cache
from fla.models.generation_utils import FLAGenerationMixin
from fla.models.utils import Cache, FLAGenerationMixin
from fla import Attention, GatedDeltaNet, GatedDeltaNetForCausalLM, GatedDeltaNetModel
from fla.models.hybrid import get_hybrid_attention_spec, normalize_hybrid_attention_config
from fla.models.generation_utils import FLAUnsupportedCacheGenerationMixin
from fla.modules.activations.ops import swiglu
from fla.modules.causal_conv1d import ShortConvolution, causal_conv1d
from fla.modules.causal_conv1d.ops import causal_conv1d, causal_conv1d_update
from fla.modules.fused_cross_entropy.ops import cross_entropy_loss
from fla.modules.fused_kl_div.ops import fused_kl_div_loss
from fla.modules.fused_linear_cross_entropy.ops import LinearLossParallel
from fla.modules.grpo.ops import fused_grpo_loss
from fla.modules.long_conv import LongConvolution, PositionalEmbedding
from fla.modules.norm.fused_norm_gate import FusedRMSNormGated, rms_norm_gated_linear
from fla.modules.norm.l2norm import l2norm, l2norm_fwd
from fla.modules.norm.layernorm import RMSNorm
from fla.modules.norm.layernorm_gated import RMSNormGated
from fla.modules.rotary.ops import RotaryEmbedding
from fla.modules.token_shift.ops import token_shift
from fla.ops.attnres.fused import fused_attnres
from fla.ops.generalized_delta_rule.dplr.chunk import chunk_dplr_delta_rule
from fla.ops.gla.fused_chunk import fused_chunk_gla
from fla.ops.hc.fused import fused_hc_post, fused_hc_pre
from fla.ops.iso_kdn.gain import iso_kdn_gain
from fla.ops.mesa_net.decoding_one_step import mesa_net_decoding_one_step
from fla.ops.rwkv7.fused_addcmul import naive_addcmul_rwkv7, torch_addcmul_rwkv7
from fla.ops.stickbreaking_attn.decoding import parallel_stickbreaking_attn_decoding
from fla.ops.utils.cumsum import chunk_local_cumsum
from fla.ops.utils.padding import get_unpad_data, index_first_axis, pad_input
from fla.ops.utils.solve_tril import solve_tril
from fla.ops.wall_attn.decode import build_wall_kv_cache, parallel_wall_attn_decoding
from fla.utils.decorators import input_guard, tensor_cache
from fla.utils.env import check_pytorch_version
from fla.utils.hardware import autocast_custom_fwd
from fla.utils.testing import assert_close
""".strip().splitlines()


@pytest.mark.parametrize("order", [1, -1], ids=["deep paths first", "deep paths last"])
def test_every_promised_path_gives_the_one_object(order):
    run_python(f"""
        import fla
        seen = {{}}
        for line in {PROMISED[::order]}:
            names = {{}}
            exec(line, {{}}, names)
            for name, value in names.items():
                assert (callable(value) or name == "ACT2FN") and seen.setdefault(name, value) is value, line
        assert fla.modules.conv.causal_conv1d is seen["causal_conv1d"]  # the submodule has not hidden it
    """)


@pytest.mark.parametrize(
    ("package", "name", "below"),
    [("fla.ops.atk", "chunk_atk_fwd", ""), ("fla.ops.atk", "chunk_atk_bwd", ""), ("fla.ops.utils", "sinkhorn", ".ops")],
)
def test_a_function_can_be_imported_from_the_file_of_its_name(package, name, below):
    function = getattr(import_module(f"{package}.{name}{below}"), name)
    assert callable(function) and getattr(import_module(package), name) is function


def test_every_promised_path_is_a_chain_of_attributes():
    """transformers 5.15 and 5.16 import only `fla`, and walk from there."""
    paths = [line.split()[1] for line in PROMISED]
    run_python(f"""
        import fla
        for path in {paths}:
            eval(path)
    """)
