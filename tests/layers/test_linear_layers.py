"""The linear-attention layers, in the options that the golden checkpoints leave out."""

import json
import math
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from fla import layers, models
from fla.models.utils import Cache
from fla.modules.feature_map import RebasedFeatureMap, TaylorFeatureMap
from fla.utils.tree import map_tensors
from tests.layers import linear_references as wanted
from tests.models.case import HYBRID, Case
from tests.support.compare import assert_near

pytestmark = pytest.mark.filterwarnings("ignore:.*checkpoints were trained with")
CONV = {"use_short_conv": True, "conv_bias": True, "conv_size": 3}
RATIO = {"num_heads": 4, "num_kv_heads": 2, "expand_k": 0.5, "expand_v": 1.5}  # K = 4, V = 12
HEAD = {"num_heads": 2, "head_dim": 6, "expand_v": 1.5}  # K = 6, V = 9
GROUPED = HEAD | {"num_v_heads": 4}
SLOTS = RATIO | {"num_slots": 5, "feature_map": "t2r"}
POLYNOMIAL = {"num_heads": 3, "num_key_value_heads": 3, "feature_dim": 5}
NEGATIVE, SQUASH = {"allow_neg_eigval": True}, {"squash_x": 3.0, "squash_eps": 0.01}


def off(*names):
    return dict.fromkeys(names, False)


# layer: its reference, its usual arguments, and what each case changes
TABLE = {
    "LinearAttention": (
        wanted.linear_attn,
        RATIO,
        [
            {"feature_map": "hedgehog", "tie_feature_map_qk": True, "do_feature_map_norm": True},
            {"feature_map": "dpfp", "norm_q": True, "output_norm": "identity"},
            {"feature_map": "t2r", "norm_k": True, "elementwise_affine": False},
            {"feature_map": "identity", "norm_q": True},
        ],
    ),
    "GatedLinearAttention": (
        wanted.gla,
        RATIO,
        [
            {"feature_map": "relu", "clamp_min": -0.3, "gate_logit_normalizer": 2, "gate_fn": "gelu", **CONV},
            off("use_output_gate"),
            off("fuse_norm"),
        ],
    ),
    "SimpleGatedLinearAttention": (wanted.simple_gla, RATIO, [{}, {"feature_map": "swish", "gate_fn": "sigmoid"}]),
    "MultiScaleRetention": (wanted.retention, RATIO, [{"feature_map": "gelu", "mode": "parallel", **CONV}]),
    "HGRNAttention": (wanted.hgrn, {"expand_ratio": 2}, [CONV, {"layer_idx": 1}]),
    "HGRN2Attention": (
        wanted.hgrn2,
        {"layer_idx": 1, "norm_eps": 1.0},
        [
            {"expand_ratio": None, "num_heads": 4, **CONV},
            {"expand_ratio": 12, "num_heads": 7},
        ],
    ),
    "LightNetAttention": (wanted.lightnet, {"norm_eps": 1.0}, [{"expand_ratio": 6, "num_heads": 2, **CONV}]),
    "ABCAttention": (
        wanted.abc,
        {"num_heads": 4},
        [
            {"use_input_gate": True, "clamp_min": -0.5, "clamp_max": 1, **off("use_norm", "use_rope"), **CONV},
            off("use_output_gate"),
        ],
    ),
    "GatedSlotAttention": (wanted.gsa, SLOTS, [{"scale": None, "norm_eps": 1.0, **CONV}]),
    "Raven": (
        wanted.raven,
        SLOTS | {"topk": 2},
        [
            {
                "decay_type": "GLA",
                "router_type": "mlp",
                "bias_rmm": True,
                "use_output_gate": True,
                "gate_fn": "sigmoid",
            },
            {"router_score": "softmax", "use_rope": True, "rope_theta": 50.0, "scale": 0.3},
        ],
    ),
    "BasedLinearAttention": (wanted.based, POLYNOMIAL, [{}, {"mode": "chunk"}, {"causal": False, "eps": 0.5}]),
    "ReBasedLinearAttention": (
        wanted.rebased,
        POLYNOMIAL | {"eps": 0.5},
        [
            {},
            {"mode": "chunk", **off("normalize", "use_gamma")},
            off("causal", "use_beta"),
        ],
    ),
    "DeltaNet": (
        wanted.delta_net,
        {"num_heads": 4, "expand_k": 0.5},
        [
            {"qk_activation": "elu", "qk_norm": "sum", "use_beta": False, **NEGATIVE},
            {"qk_activation": "relu", "d_model": 32, "hidden_size": 8, "use_short_conv": False},
        ],
    ),
    "MomentumDeltaNet": (
        wanted.momentum,
        GROUPED,
        [
            {"expand_k": 0.5, "tau_factor": 3, "min_log_mu": -0.1, **NEGATIVE},
            {"qk_norm": "sum", "min_log_mu": None, **off("use_beta", "use_gate", "use_p_times_alpha")},
            {"qk_activation": "identity", "use_output_correction": False},
        ],
    ),
    "GatedDeltaProduct": (wanted.deltaproduct, GROUPED, [{"num_householder": 3, "use_output_gate": False}]),
    "KimiDeltaAttention": (wanted.kda, GROUPED, [{"lower_bound": -9.0, "use_short_conv": False, **NEGATIVE}]),
    "GatedDeltaNet2": (wanted.gdn2, HEAD, [{"num_v_heads": 4, **NEGATIVE}, {}]),
    "Comba": (wanted.comba, GROUPED, [off("use_inner_decay"), off("use_output_correction", "use_output_gate")]),
    "PrecondGatedDeltaNet": (wanted.precond_gated_deltanet, GROUPED, [{"use_gate": False, **NEGATIVE, **SQUASH}]),
    "PrecondKDA": (wanted.precond_kda, GROUPED, [{"safe_gate": True, "lower_bound": -2.0, **NEGATIVE, **SQUASH}]),
    "IsotropicKalmanDeltaNetwork": (
        wanted.iso_kdn,
        GROUPED,
        [{"omega_min": 0.2, "r_min": 0.3, "info_scale": 2.0, "use_short_conv": False}, CONV],
    ),
    "GatedKalmaNet": (
        wanted.gka,
        HEAD | {"norm_eps": 1e-5, "ridge_ratio": 0.3},
        [
            {"num_v_heads": 4, **off("use_beta_gate", "use_forgetting_gate_kk", "gla_rescale")},
            {"num_kv_heads": 1, **off("use_alpha_connection", "use_v_conv", "use_forgetting_gate", "use_gate")},
        ],
    ),
    "GatedSlotAttention2": (
        wanted.gsa2,
        GROUPED | {"num_slots": 5},
        [
            {"oja_out_act": "none", "w_l2norm_eps": 0.1, "w_scale": 2.0, "use_oja_q_l2norm": False, **CONV},
            {"level2_axis": "slot", "oja_out_act": "softmax", "w_clip": 0.3, **off("use_w_l2norm", "use_short_conv")},
            {"oja_lower_bound": 1.5, "oja_scale": 2.0, "gdn_scale": 0.7, **off("use_gdn_qk_l2norm_in_kernel")},
        ],
    ),
    "MomAttention": (
        wanted.mom,
        HEAD,
        [
            {"shared_mem": True, "topk": 3, **CONV},
            {"single_kv_proj": True, "topk": 1, "use_output_gate": False},
        ],
    ),
    "CyclicFlowAttention": (None, HEAD | {"num_slots": 8}, []),
    "MesaNet": (None, {"num_heads": 2, "head_dim": 6}, []),
}
CASES = [
    pytest.param(name, changes, id=f"{name}-{number}")
    for name, (*_, cases) in TABLE.items()
    for number, changes in enumerate(cases)
]


def linear_layer(name, **changes):
    index = {} if name == "BasedLinearAttention" else {"layer_idx": 0}
    return getattr(layers, name)(**{"hidden_size": 32, **index} | TABLE[name][1] | changes).eval()


@torch.no_grad()
def shaken(name, changes):
    """A float64 layer whose parameters all differ and whose decays are slow, with the keywords of its call."""
    layer = linear_layer(name, **changes).double()
    for key, parameter in layer.named_parameters():
        parameter.uniform_(-2, 0) if "_log" in key else parameter.add_(torch.randn_like(parameter), alpha=0.2)
    floored = name.startswith("HGRN")
    return layer, {"lower_bound": torch.rand(layer.f_proj.out_features).double()} if floored else {}


def output(result):
    return result if isinstance(result, torch.Tensor) else result[0]


@pytest.mark.parametrize(("name", "changes"), CASES)
@torch.no_grad()
def test_layer_equals_its_reference(name, changes):
    (layer, keywords), x = shaken(name, changes), torch.randn(2, 9, 32).double()
    expected = torch.stack([layer.o_proj(TABLE[name][0](layer, row, **keywords).flatten(1)) for row in x])
    tolerance = 1e-6 if getattr(layer, "rotary", None) else 1e-9  # rotary angles are float32
    assert_near(output(layer(x, **keywords)), expected, tolerance)


@pytest.mark.parametrize(("name", "changes"), [case for case in CASES if "Based" not in case.values[0]])
@torch.no_grad()
def test_padded_pieces_equal_whole_rows(name, changes):
    (layer, keywords), x, cache = shaken(name, changes), torch.randn(2, 8, 32).double(), Cache()
    for earlier in range(layer.layer_idx):
        cache.update(layer_idx=earlier)
    mask = torch.tensor([[0, 0, 1, 1, 1, 0, 1, 1], [1, 1, 1, 1, 1, 1, 0, 1]]).bool()
    pieces = [layer(x[:, a:b], mask[:, :b], cache, True, **keywords)[0] for a, b in ((0, 2), (2, 5), (5, 7), (7, 8))]
    whole = torch.cat([layer(row[real][None], **keywords)[0][0] for row, real in zip(x, mask, strict=True)])
    assert_near(torch.cat(pieces, 1)[mask], whole, 1e-9)


@pytest.mark.parametrize(("name", "changes"), CASES)
def test_autocast(name, changes):
    layer, x = linear_layer(name, **changes).train(), torch.randn(2, 5, 32, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = output(layer(x))
    assert y.dtype == torch.bfloat16 and torch.autograd.grad(y.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("name", ["BasedLinearAttention", "ReBasedLinearAttention"])
def test_polynomial_layers_keep_documents_apart_and_refuse_the_rest(name):
    layer, x, bounds = linear_layer(name), torch.randn(2, 5, 32), torch.tensor([0, 5, 10])
    assert_near(layer(x.view(1, 10, 32), cu_seqlens=bounds).view_as(x), layer(x), 1e-5)
    with pytest.raises(ValueError, match="past_key_values"):
        layer(x, past_key_values=Cache())
    with pytest.raises(ValueError, match="causal"):
        linear_layer(name, causal=False)(x.view(1, 10, 32), cu_seqlens=bounds)


def windows(*widths):
    return tuple(f"3 {width} 4" for width in widths)


SLOT_STATE, KEY_FIRST, DELTA_WINDOWS = ["3 4 4 5", "3 4 5 12"], "3 4 6 9", windows(12, 12, 36)
LAYOUTS = [
    ("LinearAttention", {"feature_map": "hedgehog", "do_feature_map_norm": True}, ("3 4 8 12", "3 1 4 8"), None),
    ("GatedLinearAttention", {"use_short_conv": True}, "3 4 12 4", windows(16, 8, 24)),
    ("SimpleGatedLinearAttention", {}, "3 4 12 4", windows(16, 8, 24)),
    ("MultiScaleRetention", {}, "3 4 4 12", None),
    ("HGRNAttention", {"use_short_conv": True}, "3 64", windows(64, 64)),
    ("HGRN2Attention", {"expand_ratio": 12, "use_short_conv": True, "layer_idx": 0}, "3 2 16 12", windows(24, 24, 32)),
    ("LightNetAttention", {"expand_ratio": 12}, "3 2 16 12", None),
    ("ABCAttention", {"num_slots": 5}, ("3 4 4 5", "3 4 5 8", "3 1 4 5"), None),
    ("GatedSlotAttention", {}, SLOT_STATE, None),
    ("Raven", {}, SLOT_STATE, None),
    ("CyclicFlowAttention", {}, ("3 2 6 8", "3 2 8 9", "3 2"), windows(12, 12, 18)),
    ("MesaNet", {"use_short_conv": False}, ("3 2 6 6", "3 2 6 6"), windows(12, 12)),
    ("DeltaNet", {}, "3 4 4 8", windows(16, 16, 32)),
    ("MomentumDeltaNet", {}, "3 2 4 6 9", DELTA_WINDOWS),
    ("GatedDeltaProduct", {}, KEY_FIRST, windows(12, 24, 72)),
    ("KimiDeltaAttention", {}, "3 4 9 6", DELTA_WINDOWS),
    ("GatedDeltaNet2", GROUPED, KEY_FIRST, DELTA_WINDOWS),
    ("Comba", {}, KEY_FIRST, DELTA_WINDOWS),
    ("PrecondGatedDeltaNet", {}, (KEY_FIRST, "3 2 6"), DELTA_WINDOWS),
    ("PrecondKDA", {}, (KEY_FIRST, "3 4 6"), DELTA_WINDOWS),
    ("IsotropicKalmanDeltaNetwork", {}, ("3 4 9 6", "3 4"), DELTA_WINDOWS),
    ("GatedKalmaNet", {"num_v_heads": 4}, ("3 4 6 6", KEY_FIRST), DELTA_WINDOWS),
    ("GatedSlotAttention2", {}, ("3 2 6 5", KEY_FIRST), windows(12, 12, 36, 10)),
    ("MomAttention", {}, ["3 8 2 9 6"], tuple([f"3 8 {width} 4", None] for width in (12, 12, 18))),
]


@pytest.mark.parametrize(("name", "changes", "recurrent", "conv"), LAYOUTS, ids=[row[0] for row in LAYOUTS])
@torch.no_grad()
def test_cache_layout(name, changes, recurrent, conv):
    layer, cache = linear_layer(name, **changes).bfloat16(), Cache()
    for length in (2, 1):
        layer(torch.randn(3, length, 32).bfloat16(), past_key_values=cache, use_cache=True)
        for key, shapes, dtype in (("recurrent_state", recurrent, torch.float32), ("conv_state", conv, torch.bfloat16)):
            assert (
                map_tensors(lambda x, dtype=dtype: x.dtype == dtype and " ".join(map(str, x.shape)), cache[0][key])
                == shapes
            )
    assert cache.get_seq_length() == 3 and (cache[0]["ffn_state"] is not None) == (name == "LightNetAttention")


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("GatedLinearAttention", "mode", "fast"),
        ("GatedLinearAttention", "num_kv_heads", 3),
        ("GatedLinearAttention", "expand_k", 0.3),
        ("GatedLinearAttention", "gate_fn", "powlu"),
        ("LinearAttention", "feature_map", "cos"),
        ("LinearAttention", "output_norm", "layer"),
        ("HGRN2Attention", "expand_ratio", None),
        ("HGRN2Attention", "expand_ratio", 64),
        ("LightNetAttention", "num_heads", 3),
        ("GatedSlotAttention", "feature_map", "elu"),
        ("Raven", "topk", 6),
        ("Raven", "decay_type", "mamba"),
        ("Raven", "use_short_conv", True),
        ("CyclicFlowAttention", "num_slots", 7),
        ("BasedLinearAttention", "num_key_value_heads", 1),
        ("MesaNet", "lambda_lower_bound", 1.0),
        ("DeltaNet", "qk_norm", "max"),
        ("Comba", "num_v_heads", 3),
        ("GatedDeltaProduct", "num_householder", 0),
        ("KimiDeltaAttention", "safe_gate", True),
        ("PrecondKDA", "lower_bound", 1.0),
        ("IsotropicKalmanDeltaNetwork", "r_min", 0.0),
        ("GatedKalmaNet", "num_kv_heads", 3),
        ("GatedSlotAttention2", "use_slot_proj", False),
        ("GatedSlotAttention2", "oja_lower_bound", None),
        ("MomAttention", "topk", 9),
        ("MomAttention", "use_short_conv", False),
    ],
)
def test_a_bad_argument_is_named(name, argument, value):
    with pytest.raises((ValueError, NotImplementedError), match=f"`{argument}`"):
        linear_layer(name, **{argument: value})


def test_raven_is_noisy_only_in_training():
    layer, x = linear_layer("Raven", topk=1, router_score="softmax"), torch.randn(1, 1, 32).expand(1, 4000, 32) * 3
    assert (layer.route(x) == layer.route(x)[:, :1]).all()
    shares = (layer.train().route(x) > 0).float().mean(1)  # with Gumbel noise, the winner is a draw from the softmax
    torch.testing.assert_close(shares, layer.r_proj(x[:, 0]).view_as(shares).softmax(-1), rtol=0, atol=0.04)


def test_no_gradient_flows_from_cyfas_clock_into_its_input():
    layer, seen = linear_layer("CyclicFlowAttention"), []
    layer.d_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].requires_grad))
    layer(torch.randn(1, 3, 32, requires_grad=True))
    assert seen == [False]


def test_initial_values():
    def first(model_type, **changes):
        return AutoModel.from_config(Case(model_type).config(**changes)).layers[0].attn

    assert first("comba", correction_factor=0.25, use_output_correction=False).D.tolist() == [0.25] * 2
    assert not first("kda", safe_gate=True, lower_bound=-5.0).A_log.any()
    layer = first("precond_kda", a_log_init_lower=15)
    assert min(*layer.A_log, *layer.A_log_atk) >= math.log(15) and layer.log_atk_scale._no_weight_decay
    assert layer.dt_bias.max() < -2 and not linear_layer("PrecondKDA").dt_bias.any()
    assert torch.equal(first("cyclic_flow_attention").readout[1], torch.eye(31))
    assert_near(torch.nn.functional.softplus(first("mesa_net").lambda_params), torch.full((64,), 0.75), 1e-6)
    layer = first("mom")
    assert 0.9 < layer.k_proj[1].weight.max() / (2**-2.5 * (6 / 128) ** 0.5) <= 1 and layer.q_conv1d.weight.max() > 0.45
    layer = linear_layer("MomentumDeltaNet")
    assert torch.equal(layer.mu_bias, layer.dt_bias) and layer.D_log.max() <= 0


@pytest.mark.parametrize("config", [models.ABCConfig, models.GSAConfig])
def test_both_spellings_of_expand(config):
    saved = json.loads(config(exapnd_k=2, exapnd_v=3, expand_v=4).to_json_string(use_diff=False))
    assert {key: value for key, value in saved.items() if key[:2] == "ex"} == {"expand_k": 2, "expand_v": 4}


@pytest.mark.parametrize("names", ["q", "k", "qk"])
def test_a_tied_feature_map_loads_under_either_name(names, tmp_path):
    model = Case("linear_attn").model(tie_feature_map_qk=True)
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    saved = {key.replace("map_q", f"map_{name}"): x.clone() for key, x in saved.items() for name in names}
    save_file(saved, tmp_path / "model.safetensors", {"format": "pt"})
    loaded, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    loaded.load_state_dict(saved)


@pytest.mark.parametrize(
    ("model_type", "field", "value"),
    [
        ("retnet", "use_short_conv", True),
        ("mesa_net", "use_short_conv", False),
        ("comba", "use_inner_decay", False),
        ("gsa", "use_output_gate", True),
        ("delta_net", "use_output_norm", False),
        ("gla", "use_gv", True),
        ("hgrn2", "norm_eps", 1e-3),
    ],
)
def test_a_field_that_checkpoints_were_trained_without_warns(model_type, field, value):
    with pytest.warns(UserWarning, match=f"`{field}`"):
        model = Case(model_type).model(**{field: value})
    assert model.state_dict().keys() == Case(model_type).model().state_dict().keys()


def test_moms_kernels_take_memories_without_tokens(kernel_device):
    layer, x = linear_layer("MomAttention", head_dim=16, expand_v=1, num_heads=1, num_memories=3), torch.randn(2, 4, 32)
    expected = torch.stack([layer.o_proj(wanted.mom(layer, row).flatten(1)) for row in x])
    layer, x, cache = layer.to(kernel_device), x.to(kernel_device), Cache()
    with torch.no_grad():
        pieces = [layer(piece, None, cache, True)[0] for piece in x.split([1, 2, 1], 1)]
    assert_near(torch.cat(pieces, 1), expected, 1e-3)


def test_feature_maps_give_their_polynomials():
    q, k = torch.randn(2, 7, 5).double()
    c = (q * k).sum(-1) / 5**0.5
    for features, weights in ((TaylorFeatureMap(5), 1 + c + c * c / 2), (RebasedFeatureMap(5, normalize=False), c * c)):
        assert_near((features(q) * features(k)).sum(-1), weights, 1e-12)


def test_lightnet_keeps_the_rotary_base_of_its_checkpoints():
    with pytest.warns(UserWarning, match="rope_theta"):
        model = Case("lightnet").model(attn=HYBRID["attn"] | {"rope_theta": 5.0})
    assert model.model.layers[1].attn.rotary.base == 10000


@torch.no_grad()
def test_moms_balancing_loss_counts_real_tokens():
    case = Case("mom", changes={"num_hidden_layers": 3, "aux_loss_scale": 0.5, **HYBRID})
    model, ids = case.model(), case.tokens(2)
    mask = torch.arange(case.length) >= torch.tensor([[0], [9]])
    run = partial(model, ids, mask, labels=ids.where(mask, -100))
    found = run()
    assert [x.shape for x in found.router_logits] == [(2 * case.length, 4)] * 2
    logits = torch.cat([x[mask.flatten()] for x in found.router_logits])
    balance = 4 * ((logits.argsort().argsort() >= 2).float().mean(0) * logits.softmax(-1).mean(0)).sum()
    assert_near(found.aux_loss, balance, 1e-5)
    model.config.aux_loss_scale = 0
    assert_near(found.loss - run().loss, 0.5 * balance, 1e-5)
    assert model.model.layers[0].attn(torch.randn(2, case.length, 64), mask)[3].shape == (2 * case.length, 4)
