"""The Hopper kernels and the plain ones against one table. Without a GPU, the first run in an emulator."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from fla.kernels.common import triton_internals
from fla.kernels.recurrence import plan
from fla.ops.core.arguments import RecurrenceVariant
from fla.utils import hardware
from tests.ops.core.cases import (
    GRID,
    as_a_layer_calls,
    assert_matches_token_loop,
    count_segments,
    for_kind,
    make,
    run_by_name,
)
from tests.ops.core.reference import expected, results, token_loop
from tests.support import gluon_emulator
from tests.support.compare import assert_near
from tests.support.tolerances import OP_TOLERANCE, SUMMED

DELTA, ADDITIVE, KDA = RecurrenceVariant("delta", erase=True), GRID["additive, head"], GRID["delta, channel"]
delta, kda = partial(run_by_name, DELTA), partial(run_by_name, KDA)
heads_of_128 = partial(make, heads=1, keys=128, values=128)


@pytest.fixture(params=["gluon", "plain"])
def gpu(request, kernel_device, monkeypatch):
    """`gpu(sms)` picks the kernels, and returns the device. The Hopper launches are listed in `gpu.seen`."""
    passes, real = pytest.importorskip("fla.kernels.recurrence.hopper.passes"), hardware.gpu(kernel_device)
    gluon, on_gpu = request.param == "gluon", kernel_device.type == "cuda"
    if gluon and on_gpu and not (real.gluon and triton_internals.has_gluon()):
        pytest.skip("needs a Hopper GPU and a checked release of Triton")
    launch = passes.launch if on_gpu else gluon_emulator.launch

    def listed(kernel, *arguments, **constants):
        choose.seen.append(kernel.__name__)
        launch(kernel, *arguments, **constants)

    def choose(sms):
        monkeypatch.setattr(hardware, "gpu", lambda device: real._replace(sms=sms, gluon=gluon))
        return kernel_device

    choose.seen = []
    monkeypatch.setattr(passes, "launch", listed)
    monkeypatch.setattr("fla.kernels.recurrence.hopper.channel_passes.launch", listed)
    monkeypatch.setattr(plan, "SEGMENT_CHUNKS", 1)
    yield choose
    assert bool(choose.seen) == gluon


# With one processor a program takes a whole head in both passes. With two it does so only in the backward
# pass, and with three the scans run apart.
SHAPES = {
    "whole head": (1, {"length": 400}),
    "forward apart": (2, {"length": 130}),
    "scans apart": (3, {"length": 330}),
    "one token": (1, {"length": 1, "batch": 2}),
    "no state": (1, {"length": 128, "heads": 2, "state": False}),
    "grouped": (1, {"length": 130, "heads": 2, "value_heads": 6}),
    "packed": (1, {"length": 200, "offsets": [0, 1, 1, 70, 200]}),
    "packed, scans apart": (11, {"length": 200, "offsets": [0, 1, 1, 70, 200]}),
    "split": (6, {"length": 450}),
    "split, packed, grouped": (24, {"length": 520, "value_heads": 2, "offsets": [0, 20, 520]}),
    "split, dense rows": (12, {"length": 330, "batch": 2}),
    # Two are cut, at slots that are no multiples of the span, and the others fill the GPU.
    "split, uneven": (12, {"length": 1000, "offsets": [0, 40, 40, 430, 440, 441, 570, 580, 970]}),
}


@pytest.mark.parametrize("kind", [DELTA, ADDITIVE], ids=["delta", "additive"])
@pytest.mark.parametrize("name", SHAPES)
def test_each_arrangement(gpu, kind, name, monkeypatch):
    (sms, shape), split = SHAPES[name], name.startswith("split")
    monkeypatch.setattr(plan, "SEGMENT_CHUNKS", 1 if split else 32)
    arguments = for_kind(kind, heads_of_128(gpu(sms), **shape))
    assert (count_segments(arguments, kind.erase) > 1) == split
    assert_matches_token_loop(partial(run_by_name, kind), arguments, reference=partial(token_loop, erase=kind.erase))


@pytest.mark.parametrize(
    "shape",
    [
        {"keys": 64, "values": 64},
        {"keys": 128, "values": 64, "length": 70},
        {"keys": 256, "values": 128, "length": 140, "offsets": [0, 1, 1, 135]},
        {"keys": 256, "values": 512, "length": 20, "state": False},
        pytest.param({"keys": 64, "values": 192, "heads": 2, "batch": 2}, marks=pytest.mark.slow),
        pytest.param({"keys": 128, "values": 256, "length": 330}, marks=pytest.mark.slow),
        pytest.param({"keys": 256, "values": 256, "length": 200, "value_heads": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_other_head_sizes(gpu, shape):
    arguments = heads_of_128(gpu(1), **shape)
    assert_matches_token_loop(delta, as_a_layer_calls(arguments) if "offsets" in shape else arguments)


@pytest.mark.parametrize("options", [{}, {"allow_neg_eigval": True, "lower_bound": -4.0}], ids=str)
@pytest.mark.parametrize("value_heads", [1, 2])
def test_fused_activations(gpu, options, value_heads):
    assert_matches_token_loop(delta, as_a_layer_calls(heads_of_128(gpu(1), value_heads=value_heads), **options))


@pytest.mark.parametrize("fused_gate", [False, True])
@pytest.mark.parametrize("shape", [{}, {"value_heads": 2, "values": 64, "offsets": [0, 1, 1, 70, 130]}], ids=str)
def test_a_decay_by_channel(gpu, shape, fused_gate):
    arguments = heads_of_128(gpu(1), **shape)
    arguments = as_a_layer_calls(arguments, lower_bound=None if shape else -5.0) if fused_gate else arguments
    assert_matches_token_loop(kda, for_kind(KDA, arguments))


@pytest.mark.parametrize("gpu", ["gluon"], indirect=True)
@pytest.mark.parametrize("name", ["one token", "split", pytest.param("split, dense rows", marks=pytest.mark.slow)])
def test_each_arrangement_by_channel(gpu, name):
    sms, shape = SHAPES[name]
    arguments = for_kind(KDA, heads_of_128(gpu(sms), **shape))
    assert_matches_token_loop(kda, arguments)
    assert set(gpu.seen) == {"prepare_by_channel", "scan_by_channel", "gradients_by_channel"}
    assert gpu.seen.count("scan_by_channel") == (5 if name.startswith("split") else 3)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["gluon"], indirect=True)
def test_grouped_packed_and_split_by_channel(gpu, monkeypatch):
    """The tokens outside the sequences hold NaN, as do all new buffers."""
    shape = {"length": 460, "value_heads": 3, "offsets": [0, 1, 1, 20, 450]}
    arguments, empty_like = for_kind(KDA, as_a_layer_calls(heads_of_128(gpu(18), **shape))), torch.empty_like
    arguments["g"] = arguments["g"].bfloat16()
    clean = assert_matches_token_loop(kda, arguments)
    assert gpu.seen.count("scan_by_channel") == 5
    for name in ("q", "k", "v", "g", "beta"):
        arguments[name][:, 450:] = torch.nan
    monkeypatch.setattr(torch, "empty_like", lambda *args, **kwargs: empty_like(*args, **kwargs).fill_(torch.nan))
    for name, value in results(kda, arguments).items():
        assert torch.equal(value, clean[name]), name


@pytest.mark.parametrize("step", [-2.0, -30.0, -torch.inf])
@pytest.mark.parametrize("channels", [slice(6, 36), slice(70, 100)], ids=["first half", "second half"])
def test_steep_channels_change_no_earlier_bit(gpu, step, channels):
    """The portable kernel takes 64 channels at a time. Steep ones enter loops that must leave the next 64 right."""
    arguments = for_kind(KDA, heads_of_128(gpu(1)))
    gentle = kda(**arguments)[0]
    arguments["g"][:, 20:, :, channels] = step
    assert torch.equal(assert_matches_token_loop(kda, arguments)["o"][:, :20], gentle[:, :20])


@pytest.mark.parametrize("gpu", ["gluon"], indirect=True)
@pytest.mark.parametrize("step", [-5.0, -20.0])
@pytest.mark.parametrize("size", [2.0**-40, 2.0**20])
def test_steep_steps_leave_the_whole_range_to_the_inputs(gpu, step, size):
    arguments = for_kind(KDA, heads_of_128(gpu(1), 70))
    assert_matches_token_loop(kda, arguments | {"g": torch.full_like(arguments["g"], step), "q": arguments["q"] * size})


@pytest.mark.parametrize("gpu", ["gluon"], indirect=True)
def test_a_steep_step_among_gentle_ones_keeps_the_digits_of_its_gradient(gpu):
    arguments, steep = for_kind(KDA, heads_of_128(gpu(1))), [0, 15, 16, 37, 63, 100]
    arguments["g"][:, steep[::2], :, ::2], arguments["g"][:, steep[1::2], :, 1::2] = -16.0, -16.0
    found, wanted, chosen = results(kda, arguments)["dg"], expected(arguments)["dg"], arguments["g"] == -16
    assert_near(found[chosen], wanted[chosen], OP_TOLERANCE[torch.bfloat16] * SUMMED["dg"])


@pytest.mark.parametrize("gate", ["softplus", "bounded"])
def test_the_activation_by_channel_keeps_the_digits_of_float32(gate):
    activation = pytest.importorskip("fla.kernels.recurrence.hopper.channel_gates").channel_log_decay
    raw = torch.linspace(-20, 20, 4001)
    x, log_rate = raw.double().requires_grad_(), torch.zeros_like(raw).double().requires_grad_()
    exact = -log_rate.exp() * F.softplus(x) if gate == "softplus" else -5 * (log_rate.exp() * x).sigmoid()
    found = gluon_emulator.emulated(activation)(raw, (None, None, -5.0), 0, 0, gate)
    for value, wanted in zip(found, (exact, *torch.autograd.grad(exact.sum(), (x, log_rate))), strict=True):
        torch.testing.assert_close(value.double(), wanted, rtol=2e-6, atol=0)  # the exponent rounds by up to 1e-6


def test_absent_gates(gpu):
    assert_matches_token_loop(delta, heads_of_128(gpu(1)) | {"g": None, "beta": None})


@pytest.mark.parametrize("sms", [1, 3])
def test_strong_decay_and_no_write(gpu, sms):
    arguments = heads_of_128(gpu(sms))
    arguments["g"] -= 20
    arguments["g"][:, 70], arguments["beta"][:, ::3] = -torch.inf, 0
    assert_matches_token_loop(delta, arguments)


def test_repeated_keys(gpu):
    arguments = heads_of_128(gpu(1), 256, state=False)
    key = F.normalize(torch.randn(128), dim=0).to(arguments["k"]).expand_as(arguments["k"])
    arguments |= {"q": key, "k": key, "scale": 1.0}
    arguments["g"].fill_(-0.001), arguments["beta"].fill_(0.85)
    actual, wanted = results(delta, arguments), expected(arguments)
    assert (actual.pop("dg") - wanted["dg"]).norm() <= 3e-2 * wanted["dbeta"].norm()
    for name, value in actual.items():
        assert_near(value, wanted[name], 3e-2, name)


@pytest.mark.parametrize(("sms", "keys"), [(1, 128), (7, 128), (1, 256)])
def test_nan_reaches_no_other_sequence(gpu, sms, keys, monkeypatch):
    arguments, empty_like = heads_of_128(gpu(sms), 200, keys=keys, offsets=[0, 70, 150]), torch.empty_like
    clean = results(delta, arguments)
    for name in ("q", "k", "v", "g", "beta"):
        arguments[name][:, 70:] = torch.nan
    monkeypatch.setattr(torch, "empty_like", lambda *args, **kwargs: empty_like(*args, **kwargs).fill_(torch.nan))
    found = results(delta, arguments)
    for name in ("o", "dq", "dk", "dv", "dg", "dbeta"):
        assert torch.equal(found[name][:, :70], clean[name][:, :70]), name
        assert not found[name][:, 150:].any(), name


def test_the_output_is_the_same_without_gradients(gpu):
    arguments = heads_of_128(gpu(1))
    trained = results(delta, arguments)["o"]
    assert torch.equal(delta(**arguments)[0], trained)


def test_a_graph_traced_without_gradients_has_them(gpu):
    arguments = heads_of_128(gpu(1), 70)
    traced = make_fx(lambda given: delta(**given, output_final_state=True))(arguments)
    assert_matches_token_loop(lambda output_final_state, **given: traced(given), arguments)


def test_the_recurrent_form_makes_its_own_workspaces(gpu):
    assert_matches_token_loop(partial(run_by_name, DELTA._replace(stepwise=True)), heads_of_128(gpu(1), 9))
