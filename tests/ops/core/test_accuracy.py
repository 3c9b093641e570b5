"""The output, the final state and every gradient against the float64 token loop, on both back ends."""

import pytest
import torch
import torch.nn.functional as F

from fla.kernels.recurrence import plan
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.utils import hardware
from tests.ops.core.cases import FORMS, as_a_layer_calls, assert_matches_token_loop, count_segments, make
from tests.ops.core.reference import expected, results
from tests.support.ahead_of_time import GPUS
from tests.support.compare import assert_near
from tests.support.tolerances import OP_TOLERANCE

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
both_forms = pytest.mark.parametrize("function", FORMS.values(), ids=FORMS)


@both_forms
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_dtype(device, function, dtype):
    assert_matches_token_loop(function, make(device, 70, dtype=dtype, batch=2))


@pytest.mark.parametrize("length", [1, 63, 64, 65, 128, 129])
def test_chunk_edges(device, length):
    assert_matches_token_loop(chunk_gated_delta_rule, make(device, length))


@both_forms
@pytest.mark.parametrize("options", [{}, {"allow_neg_eigval": True, "lower_bound": -4.0, "safe_gate": True}], ids=str)
def test_fused_activations_on_grouped_packed_input(device, function, options):
    arguments = as_a_layer_calls(make(device, 90, value_heads=4, offsets=[0, 1, 1, 70, 90]), **options)
    safe_gate = arguments.pop("safe_gate", False)
    assert_matches_token_loop(lambda **given: function(**given, safe_gate=safe_gate), arguments)


@both_forms
@pytest.mark.parametrize("missing", [("g", "beta"), ("initial_state",)], ids=str)
def test_absent_inputs(device, function, missing):
    assert_matches_token_loop(function, make(device, 70, heads=1, value_heads=2) | dict.fromkeys(missing))


def test_bounded_gate_without_rate_or_bias(device):
    arguments = as_a_layer_calls(make(device, 70), lower_bound=-0.5, A_log=None, dt_bias=None)
    assert_matches_token_loop(chunk_gated_delta_rule, arguments)


@both_forms
@pytest.mark.parametrize("offsets", [None, [0, 5, 5, 60]], ids=["dense", "packed"])
def test_reverse(device, function, offsets):
    assert_matches_token_loop(function, make(device, 70, offsets=offsets) | {"reverse": True})


@pytest.mark.parametrize("extras", [("gk",), ("gv",), ("beta",), ("gk", "gv", "beta")], ids=str)
def test_decay_and_beta_by_channel(device, extras):
    arguments = make(device, 20, dtype=torch.float32, heads=1, value_heads=2, keys=16, values=8, offsets=[0, 3, 20])
    v = arguments["v"]
    wide = {"gk": -torch.rand(1, 20, 2, 16).to(v), "gv": -torch.rand_like(v), "beta": torch.rand_like(v)}
    assert_matches_token_loop(fused_recurrent_gated_delta_rule, arguments | {name: wide[name] for name in extras})


def followed_by_nan(x):
    storage = torch.full((2 * x.numel() + 4096,), torch.nan, dtype=x.dtype, device=x.device)
    return storage[: x.numel()].view_as(x).copy_(x)


AWKWARD = [(size, size * ratio) for size in (8, 60, 96, 100, 192) for ratio in (1, 2)] + [(33, 7), (256, 512)]


@pytest.mark.parametrize("offsets", [None, [0, 3, 70]], ids=["dense", "packed"])
@pytest.mark.parametrize(("keys", "values"), AWKWARD)
def test_awkward_head_sizes(device, keys, values, offsets):
    arguments = make(device, 70, heads=1, keys=keys, values=values, offsets=offsets)
    arguments = {name: followed_by_nan(x) if x.is_floating_point() else x for name, x in arguments.items()}
    arguments["use_qk_l2norm_in_kernel"] = True
    assert_matches_token_loop(chunk_gated_delta_rule, arguments)
    # The interpreter takes seconds over each 16 values, and the backward pass is the one just checked.
    if device.type == "cuda" or values <= 120:
        stepped = fused_recurrent_gated_delta_rule(**arguments, output_final_state=True)
        wanted = expected(arguments)
        for name, value in zip(("o", "state"), stepped, strict=True):
            assert_near(value, wanted[name], OP_TOLERANCE[torch.bfloat16], name)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize(("keys", "values"), [(99, 128), (256, 512)])
def test_large_heads_in_the_exact_dtypes(device, dtype, keys, values):
    assert_matches_token_loop(chunk_gated_delta_rule, make(device, 40, dtype=dtype, heads=1, keys=keys, values=values))


@pytest.mark.parametrize("value_heads", [2, 4])
@pytest.mark.parametrize("size", [64, 100, 128])
def test_sizes_that_compilers_have_got_wrong(device, size, value_heads):
    arguments = make(device, 128, value_heads=value_heads, keys=size, values=size)
    assert_matches_token_loop(chunk_gated_delta_rule, arguments | {"use_qk_l2norm_in_kernel": True})


@pytest.mark.parametrize("size", [128, 256])
@pytest.mark.parametrize("kib", [163, 99, 64])
def test_small_shared_memory(kernel_device, monkeypatch, kib, size):
    gpu = hardware.gpu(kernel_device)._replace(shared_bytes=kib * 1024)
    monkeypatch.setattr(hardware, "gpu", lambda device: gpu)
    arguments = make(kernel_device, heads=1, keys=size, values=size)
    assert_matches_token_loop(chunk_gated_delta_rule, arguments | {"use_qk_l2norm_in_kernel": True})


@pytest.mark.parametrize(("size", "offsets"), [(128, None), (72, [0, 20, 20, 500])], ids=["dense", "packed"])
def test_time_split(kernel_device, monkeypatch, size, offsets):
    monkeypatch.setattr(plan, "SEGMENT_CHUNKS", 1)
    monkeypatch.setattr(hardware, "gpu", lambda device: GPUS["sm_90"]._replace(sms=18, gluon=False))
    arguments = make(kernel_device, 520, heads=1, keys=size, values=size, offsets=offsets)
    arguments["g"] *= 0.1  # so that every segment still remembers the first
    assert count_segments(arguments) >= 3
    assert_matches_token_loop(chunk_gated_delta_rule, arguments)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_no_decay(device, dtype):
    arguments = make(device, dtype=dtype)
    g = arguments["g"]
    g[:, ::2] = 0
    assert_matches_token_loop(chunk_gated_delta_rule, arguments)
    zero = assert_matches_token_loop(chunk_gated_delta_rule, arguments | {"g": torch.zeros_like(g)})
    plain = results(chunk_gated_delta_rule, arguments | {"g": None})
    assert all(torch.equal(value, zero[name]) for name, value in plain.items())


@pytest.mark.parametrize("decay", [-30.0, -1e4, -torch.inf])
def test_strong_decay(device, decay):
    arguments = make(device)
    arguments["g"].fill_(decay)
    actual = results(chunk_gated_delta_rule, arguments)
    assert all(value.isfinite().all() for value in actual.values())
    q, k, v, beta = (arguments[name].double() for name in ("q", "k", "v", "beta"))
    assert_near(actual["o"], (beta * (q * k).sum(-1))[..., None] * v / 8, OP_TOLERANCE[torch.bfloat16])


def test_the_gradient_of_a_strong_decay_keeps_its_digits(kernel_device):
    arguments = make(kernel_device)
    assert_matches_token_loop(chunk_gated_delta_rule, arguments | {"g": arguments["g"] - 20})


def test_a_reset_in_the_middle_of_a_chunk(device):
    arguments = make(device, dtype=torch.float32)
    arguments["g"][:, 70] = -torch.inf
    assert_matches_token_loop(
        chunk_gated_delta_rule, arguments, 5e-5
    )  # the later gaps are differences of sums near -100


# Every write cancels the one before, so a result is a small sum of many terms, each rounded to the inputs' dtype.
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 3e-2), (torch.float32, 1e-4)], ids=str)
def test_repeated_keys(device, dtype, tolerance):
    arguments = make(device, 256, dtype=dtype, state=False)
    key = F.normalize(torch.randn(64), dim=0).to(arguments["k"]).expand_as(arguments["k"])
    g, beta = arguments["g"], arguments["beta"]
    arguments |= {"q": key, "k": key, "scale": 1.0}
    o, _ = chunk_gated_delta_rule(**arguments | {"g": torch.zeros_like(g), "beta": torch.ones_like(beta)})
    assert_near(o, arguments["v"], tolerance)

    arguments |= {"g": torch.full_like(g, -0.001), "beta": torch.full_like(beta, 0.85)}
    actual, wanted = results(chunk_gated_delta_rule, arguments), expected(arguments)
    # The true dg nearly vanishes here, so its error is measured on the scale of the other gate's gradient.
    assert (actual.pop("dg") - wanted["dg"]).norm() <= tolerance * wanted["dbeta"].norm()
    for name, value in actual.items():
        assert_near(value, wanted[name], tolerance, name)


@both_forms
def test_large_state_in_float16(device, function):
    arguments = make(device, 70, dtype=torch.float16)
    arguments["initial_state"].fill_(65536)
    arguments["q"].zero_()[..., 0] = 1
    arguments["g"].zero_()
    arguments["beta"].zero_()
    o, state = function(**arguments, scale=1 / 8, output_final_state=True)
    assert (o == 8192).all()
    assert torch.equal(state, arguments["initial_state"])


def test_keys_wider_than_the_kernels_take(device):
    assert_matches_token_loop(chunk_gated_delta_rule, make(device, 70, heads=1, keys=300, values=8))


def test_wide_keys_on_the_tiles_of_turing(kernel_device, monkeypatch):
    monkeypatch.setattr(hardware, "gpu", lambda device: GPUS["sm_75"])
    arguments = make(kernel_device, 40, heads=1, keys=256, values=40, dtype=torch.float16)
    assert_matches_token_loop(chunk_gated_delta_rule, arguments)
