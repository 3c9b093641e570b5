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

DELTA, ADDITIVE, KDA = RecurrenceVariant("delta", erase=True), GRID["additive, head"], GRID["delta, channel"]
delta = partial(run_by_name, DELTA)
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
        {"keys": 256, "values": 128, "length": 140, "offsets": [0, 1, 1, 135]},
        {"keys": 256, "values": 512, "length": 20, "state": False},
        pytest.param({"keys": 64, "values": 192, "heads": 2, "batch": 2}, marks=pytest.mark.slow),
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


@pytest.mark.parametrize("shape", [{}, {"value_heads": 2, "values": 64, "offsets": [0, 1, 1, 70, 130]}], ids=str)
@pytest.mark.parametrize("fused_gate", [False, True])
def test_a_decay_by_channel(gpu, shape, fused_gate):
    arguments = heads_of_128(gpu(1), **shape)
    assert_matches_token_loop(
        partial(run_by_name, KDA), for_kind(KDA, as_a_layer_calls(arguments) if fused_gate else arguments)
    )


@pytest.mark.parametrize("step", [-2.0, -30.0, -torch.inf])
@pytest.mark.parametrize("channels", [slice(6, 36), slice(70, 100)], ids=["first half", "second half"])
def test_steep_channels_change_no_earlier_bit(gpu, step, channels):
    """The kernel takes 64 channels at a time. Steep ones enter loops that must leave the next 64 right."""
    arguments = for_kind(KDA, heads_of_128(gpu(1)))
    gentle = run_by_name(KDA, **arguments)[0]
    arguments["g"][:, 20:, :, channels] = step
    assert torch.equal(assert_matches_token_loop(partial(run_by_name, KDA), arguments)["o"][:, :20], gentle[:, :20])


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
