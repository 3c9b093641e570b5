from functools import partial

import pytest
import torch

from fla.modules.norm import FusedRMSNormGated, FusedRMSNormSwishGate, RMSNorm, rms_norm, rms_norm_gated
from tests.modules.support import assert_matches, assert_same_bits, each_dtype, evaluate, random
from tests.support.compare import HALF, assert_near
from tests.support.tolerances import MODULE_TOLERANCE


def formula(x, g=None, weight=None, bias=None, residual=None, eps=1e-5, activation="swish", prenorm=False):
    total = x if residual is None else x + residual
    y = torch.nn.functional.rms_norm(total, total.shape[-1:], weight, eps) + (0 if bias is None else bias)
    if g is not None:
        y = y * (1 if activation == "sigmoid" else g) / (1 + torch.exp(-g))
    return (y, total) if prenorm else y


def make_inputs(names, shape, device, dtype=torch.float32):
    shapes = {name: shape[-1:] if name in ("weight", "bias") else shape for name in names.split()}
    return {name: random(*size, device=device, dtype=dtype) for name, size in shapes.items()}


def normalise(weight=None, eps=1e-5, **arguments):
    return (rms_norm_gated if "g" in arguments else rms_norm)(weight=weight, eps=eps, **arguments)


@each_dtype
@pytest.mark.parametrize(
    ("names", "shape", "options"),
    [
        ("x", (5, 60), {"eps": 0.0}),
        ("x weight residual", (2, 11, 1040), {"prenorm": True}),
        ("x g weight", (2, 37, 4, 128), {}),
        ("x g weight bias residual", (3, 100), {"activation": "sigmoid", "prenorm": True, "eps": 0.5}),
    ],
)
def test_matches_the_formula(device, dtype, names, shape, options):
    assert_matches(partial(normalise, **options), partial(formula, **options), make_inputs(names, shape, device, dtype))


@pytest.mark.parametrize("shape", [(3, 8200), (2, 32769), (128,), (0, 128)])
def test_wide_single_and_absent_rows(device, shape):
    assert_matches(normalise, formula, make_inputs("x weight", shape, device))


def test_float64_keeps_its_precision(device):
    assert_matches(normalise, formula, make_inputs("x g weight bias residual", (3, 20), device, torch.float64))


@pytest.mark.parametrize(
    ("residual_dtype", "residual_in_fp32", "sum_dtype"),
    [(None, False, HALF), (None, True, torch.float32), (torch.float32, False, torch.float32), (HALF, True, HALF)],
)
def test_dtype_of_the_sum(device, residual_dtype, residual_in_fp32, sum_dtype):
    inputs = make_inputs("x", (3, 128), device, HALF) | make_inputs("weight", (128,), device)
    if residual_dtype:
        inputs |= make_inputs("residual", (3, 128), device, residual_dtype)
    ours = partial(rms_norm, prenorm=True, residual_in_fp32=residual_in_fp32)
    (y, total), _ = assert_matches(ours, partial(formula, prenorm=True), inputs)
    assert (y.dtype, total.dtype) == (HALF, sum_dtype)


def test_the_sum_is_not_rounded_before_it_is_normalised(device):
    inputs = make_inputs("x weight", (3, 128), device) | make_inputs("residual", (3, 128), device, HALF)
    outputs, gradients, dy = evaluate(normalise, inputs)
    expected_outputs, expected_gradients, _ = evaluate(formula, {name: x.double() for name, x in inputs.items()}, dy)
    assert_near(outputs[0], expected_outputs[0], MODULE_TOLERANCE[torch.float32])
    assert_near(gradients["x"], expected_gradients["x"], MODULE_TOLERANCE[torch.float32])


@pytest.mark.parametrize("output", [0, 1])
def test_a_loss_on_one_output_alone(device, output):
    inputs = make_inputs("x weight residual", (3, 128), device)
    assert_matches(
        lambda **kw: normalise(**kw, prenorm=True)[output], lambda **kw: formula(**kw, prenorm=True)[output], inputs
    )


def test_strided_inputs_and_gradients(device):
    wide = partial(random, 3, 5, 256, device=device)
    inputs = {"x": wide()[..., 128:], "g": wide()[..., ::2], "weight": wide()[0, 0, ::2]}
    inputs["residual"] = random(5, 3, 128, device=device).transpose(0, 1)
    gradients = [wide()[..., :128], random(128, device=device).expand(3, 5, 128)]
    assert_matches(partial(normalise, prenorm=True), partial(formula, prenorm=True), inputs, gradients)


def test_squares_that_overflow_float16(device):
    x = torch.full((3, 128), 60000.0, device=device, dtype=torch.float16)
    assert rms_norm(x, None).unique().tolist() == [1]


def test_same_input_same_bits(device):
    inputs = make_inputs("x g weight", (300, 128), device, HALF)
    first = evaluate(normalise, inputs)
    assert_same_bits(first, evaluate(normalise, inputs, first[2]))


@pytest.mark.parametrize(
    ("module", "names", "options", "keys"),
    [
        (RMSNorm(8), "x residual", {}, ["weight"]),
        (RMSNorm(8, bias=True, eps=0.1), "x", {"eps": 0.1}, ["weight", "bias"]),
        (RMSNorm(8, elementwise_affine=False, bias=True), "x", {}, []),
        (FusedRMSNormGated(8, activation="sigmoid"), "x g residual", {"activation": "sigmoid"}, ["weight"]),
        (FusedRMSNormSwishGate(8, eps=0.1), "x g", {"eps": 0.1}, ["weight"]),
    ],
)
def test_modules_pass_on_their_settings(module, names, options, keys):
    assert {key: value.unique().item() for key, value in module.state_dict().items()} == {
        key: key == "weight" for key in keys
    }
    parameters = {key: random(8) for key in keys}
    module.load_state_dict(parameters)
    inputs = make_inputs(names, (3, 8), "cpu")
    expected = formula(**inputs, **parameters, **options, prenorm=True)
    torch.testing.assert_close(module(**inputs, prenorm=True), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "`x` must be a tensor"),
        ({"x": torch.zeros(()), "g": torch.zeros(())}, ValueError, "`x` needs a last axis"),
        ({"g": torch.zeros(1, 8)}, ValueError, "`g` must have shape"),
        ({"g": None}, TypeError, "`g` must be a tensor"),
        ({"weight": torch.zeros(1)}, ValueError, "`weight` must have shape"),
        ({"bias": torch.zeros(8, device="meta")}, ValueError, "`bias` is on meta"),
        ({"residual": torch.zeros(3, 8, dtype=torch.int32)}, TypeError, "`residual` must have dtype"),
        ({"activation": "gelu"}, ValueError, "`activation`"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        rms_norm_gated(**{"x": torch.zeros(3, 8), "g": torch.zeros(3, 8), "weight": None} | change)
