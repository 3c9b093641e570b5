"""The keywords that upstream FLA added between 0.6.0 and 0.6.2."""

import json
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoConfig

from fla import modules, ops
from fla.modules.fused_blocks import norm_and_input
from fla.modules.long_convolution import PositionalEmbedding
from fla.modules.norm import layer_norm_gated_linear, rms_norm_gated_linear
from fla.modules.token_shift import token_shift
from tests.models.case import Case
from tests.ops.families.case import Draw, Sample
from tests.ops.families.loops import recur
from tests.ops.families.table import CASES
from tests.support.compare import assert_near

WITH_OUT = ("gla", "simple_gla", "retention", "lightning_attn", "linear_attn", "momentum_delta_rule")


@pytest.mark.parametrize("family", WITH_OUT)
def test_out_receives_the_output(family):
    sample = Sample.of(next(case for case in CASES if case.family == family), length=3, batch=2)
    given = {"gk" if (family, name) == ("gla", "g") else name: x for name, x in sample.arguments().items()}
    op = getattr(ops, f"fused_recurrent_{family}")
    wanted, _ = op(**given)
    out = torch.zeros_like(wanted)
    assert op(**given, out=out)[0] is out and torch.equal(out, wanted)
    for bad in (out[:, :2], out.half(), out.mT.contiguous().mT):
        with pytest.raises((TypeError, ValueError), match="`out`"):
            op(**given, out=bad)
    narrow, out_narrow = given | {"v": given["v"].half()}, torch.zeros_like(out).half()
    assert op(**narrow, out=out_narrow)[0] is out_narrow and torch.equal(out_narrow, op(**narrow)[0])
    given["v"].requires_grad_()
    with pytest.raises(ValueError, match="`out` has no gradient"):
        op(**given, out=out)


def test_momentum_overwrites_its_state_only_in_a_call_that_succeeds():
    draw, op = Draw(length=3), ops.fused_recurrent_momentum_delta_rule
    given, state = draw.qkv() | {"log_alpha": draw.decay(), "log_mu": draw.decay()}, torch.randn(2, 1, 2, 8, 12)
    wanted, before = op(**given, initial_state=state, output_final_state=True), state.clone()
    with pytest.raises(ValueError, match="`out`"):
        op(**given, initial_state=state, inplace_final_state=True, out=torch.zeros(1))
    with pytest.raises(ValueError, match="needs an `initial_state`"):
        op(**given, inplace_final_state=True)
    assert torch.equal(state, before)
    found = op(**given, initial_state=state, inplace_final_state=True)
    assert found[1] is state
    assert_close(found, wanted)


@pytest.mark.parametrize("family", ["gla", "gated_delta_rule"])
def test_the_states_that_enter_each_chunk_of_each_sequence(family):
    draw = Draw(length=80)
    given = draw.qkv() | ({"g": draw.decay(8)} if family == "gla" else {"g": draw.decay(), "beta": draw.fraction()})
    first, cu_seqlens = torch.randn(2, 2, 8, 12), torch.tensor([0, 70, 80])
    op = getattr(ops, f"chunk_{family}")
    _, _, states = op(**given, initial_state=first, cu_seqlens=cu_seqlens, return_intermediate_states=True)
    _, (after_64,) = recur([first[:1]], **{name: x[:, :64] for name, x in given.items()})
    assert_near(states[0], torch.cat([first[:1], after_64, first[1:]]), 1e-5)


@pytest.mark.filterwarnings("error")
def test_a_graphs_call_has_empty_sequences_and_unused_rows():
    draw = Draw(length=12)
    given = draw.qkv() | {"g": draw.decay(), "beta": draw.fraction()}
    hints = {"use_graph": True, "max_num_seqs": 3, "disable_recompute": True}
    o, _ = ops.chunk_gated_delta_rule(**given, cu_seqlens=torch.tensor([0, 9, 9, 9]), **hints)
    assert_near(o[:, :9], recur([], **given)[0][:, :9], 1e-5)


@pytest.mark.parametrize("op", [ops.chunk_gsa, ops.fused_recurrent_gsa])
def test_gsa_transposes_both_states(op):
    draw = Draw(length=5)
    given, state = (
        draw.qkv() | {"s": draw.normal(2, 4), "g": draw.decay(4)},
        [draw.state(2, 8, 4), draw.state(2, 4, 12)],
    )
    o, final = op(**given, initial_state=state, output_final_state=True)
    found = op(**given, initial_state=[x.mT for x in state], output_final_state=True, state_v_first=True)
    assert_close(found, (o, [x.mT for x in final]))
    with pytest.raises(ValueError, match=r"initial_state\[0\]"):
        op(**given, initial_state=state, state_v_first=True)
    with pytest.raises(TypeError, match="`state_v_first` by name"):
        ops.chunk_gsa(*given.values(), None, state, True, True)


@pytest.mark.parametrize("op", [ops.chunk_kda, ops.fused_recurrent_kda])
def test_kda_without_rates(op):
    draw = Draw(length=5)
    given, x, beta = draw.qkv(), draw.normal(2, 8), draw.fraction()
    o, _ = op(**given, g=x, beta=beta, use_gate_in_kernel=True)
    assert_near(o, recur([], **given, g=-F.softplus(x), beta=beta)[0], 1e-5)
    assert_close(ops.fused_kda_gate(x), -F.softplus(x))


def test_attention_returns_float32_without_rounding_it_first():
    q, k, v = torch.randn(3, 1, 9, 2, 8).bfloat16()
    wanted = F.scaled_dot_product_attention(*(x.double().transpose(1, 2) for x in (q, k, v)), is_causal=True)
    with torch.autocast("cpu"):
        o = ops.parallel_attn(q, k, v, output_dtype=torch.float32)
    assert o.dtype == torch.float32
    assert_near(o, wanted.transpose(1, 2), 1e-5)
    with pytest.raises(ValueError, match="`output_dtype`"):
        ops.parallel_attn(q, k, v, output_dtype=torch.float16)


@pytest.mark.parametrize("own", [False, True])
def test_stickbreaking_decodes_the_last_rows(own):
    q, k, v = torch.randn(3, 1, 9, 2, 8)
    keys, rows = torch.tensor([0, 4, 9]), [3, 7, 8]
    found = ops.parallel_stickbreaking_attn_decoding(q[:, rows], k, v, None, own, torch.tensor([0, 1, 3]), keys)
    assert_close(found, tuple(x[:, rows] for x in ops.parallel_stickbreaking_attn(q, k, v, None, own, keys)))
    found = ops.parallel_stickbreaking_attn_decoding(q[:, 7:], k, v, None, own)
    assert_close(found, tuple(x[:, 7:] for x in ops.parallel_stickbreaking_attn(q, k, v, None, own)))
    with pytest.raises(ValueError, match="`cu_seqlens_q`"):
        ops.parallel_stickbreaking_attn_decoding(q, k, v, cu_seqlens_k=keys)


def test_a_zero_centered_weight(device):
    norm = modules.RMSNorm(16, device=device, zero_centered_weight=True)
    x = torch.randn(1, 3, 16, device=device, requires_grad=True)
    assert not norm.weight.any()
    norm.weight.data.normal_()
    for y in (norm(x), norm_and_input(norm, x)[0]):
        assert_near(y, F.rms_norm(x, [16], 1 + norm.weight, 1e-5), 1e-5)


def test_gated_norms_with_a_linear_map_take_an_activation():
    (x, g), (weight, bias), linear = torch.randn(2, 3, 8), torch.randn(2, 8), torch.randn(4, 8)
    rms = modules.FusedRMSNormGatedLinear(8, activation="sigmoid")
    layer = modules.FusedLayerNormGatedLinear(8, bias=True, activation="sigmoid")
    rms.load_state_dict({"weight": weight})
    layer.load_state_dict({"weight": weight, "bias": bias})
    for norm, function, normed in (
        (rms, rms_norm_gated_linear, F.rms_norm(x, [8], weight, 1e-5)),
        (layer, layer_norm_gated_linear, F.layer_norm(x, [8], weight, bias)),
    ):
        wanted = (normed * g.sigmoid()) @ linear.T
        assert_close(norm(x, g, linear), wanted)
        assert_close(function(x, g, weight, norm.bias, linear, activation="sigmoid", eps=1e-5), wanted)


def test_token_shift_checks_the_boundaries_on_the_host():
    x, cu_seqlens = torch.randn(1, 5, 4), torch.tensor([0, 2, 5])
    assert_close(token_shift(x, cu_seqlens, cu_seqlens_cpu=cu_seqlens)[0, 2], -x[0, 2])
    with pytest.raises(ValueError, match="`cu_seqlens_cpu`"):
        token_shift(x, cu_seqlens, cu_seqlens_cpu=cu_seqlens + 1)


def test_the_positional_embedding_can_be_called():
    assert_close(PositionalEmbedding(emb_dim=3, seq_len=5)(2)[0, :, 0], torch.tensor([0, 0.25]))


@pytest.mark.parametrize("model_type", ["gsa", "hgrn2"])
def test_the_output_norms_epsilon_is_chosen_and_an_ambiguous_file_warns(model_type, tmp_path):
    case, file = Case(model_type), tmp_path / "config.json"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*output_norm_eps")
        assert case.model().model.layers[0].attn.g_norm.eps == 1e-5
        assert case.model(norm_eps=1e-3, output_norm_eps=1e-3).model.layers[0].attn.g_norm.eps == 1e-3
        case.config().save_pretrained(tmp_path)
        AutoConfig.from_pretrained(tmp_path)
        file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "output_norm_eps"}))
        assert AutoConfig.from_pretrained(tmp_path, output_norm_eps=1e-6).output_norm_eps == 1e-6
    with pytest.warns(UserWarning, match="Set `output_norm_eps` to 1e-06"):
        AutoConfig.from_pretrained(tmp_path)
