"""Sizes, graphs and compilations that only a GPU can show."""

from functools import partial

import pytest
import torch

from fla.modules.activations import swiglu
from fla.modules.convolution import causal_conv1d, causal_conv1d_update
from fla.modules.norm import rms_norm, rms_norm_gated
from tests.modules.support import evaluate
from tests.support.compare import assert_near
from tests.support.tolerances import MODULE_TOLERANCE

pytestmark = pytest.mark.gpu
random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
integers = partial(torch.tensor, device="cuda", dtype=torch.int32)


@pytest.fixture
def large_memory():
    torch.cuda.empty_cache()
    if torch.cuda.get_device_properties(0).total_memory < 38 * 2**30:
        pytest.skip("needs a GPU with 40 GB")
    yield
    torch.cuda.empty_cache()


def convolve(x, weight, offsets=None):
    return causal_conv1d(x, weight, activation="silu", cu_seqlens=offsets)[0]


def gated_heads(x, weight):
    heads = x.unflatten(-1, (-1, 128))
    return rms_norm_gated(heads, heads, weight).flatten(-2)


FUNCTIONS = {
    "convolution": (convolve, (2048, 4)),
    "norm": (lambda x, weight: rms_norm(x, weight, residual=x), (2048,)),
    "gated norm": (gated_heads, (128,)),
    "swiglu": (lambda x, weight: swiglu(x, x), (1,)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.huge
def test_the_row_past_2_31_elements_equals_that_row_alone(name, large_memory):
    function, weight_shape = FUNCTIONS[name]
    x, weight = random(2049, 512, 2048), random(weight_shape)
    dy = torch.zeros_like(x)
    dy[-1].normal_()
    (y,), gradients, _ = evaluate(function, {"x": x, "weight": weight}, [dy])
    (y_alone,), gradients_alone, _ = evaluate(function, {"x": x[-1:], "weight": weight}, [dy[-1:]])
    assert torch.equal(y[-1:], y_alone)
    assert torch.equal(gradients["x"][-1:], gradients_alone["x"])
    assert_near(gradients["weight"], gradients_alone["weight"], MODULE_TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.huge
def test_a_sequence_past_2_31_elements_equals_its_parts_joined_by_the_state(packed, large_memory):
    length, cut = 524352, 524000
    x, weight, dy = random(1, length, 4096), random(4096, 4), random(1, length, 4096)
    whole = partial(causal_conv1d, output_final_state=True, cu_seqlens=integers([0, length]) if packed else None)
    dfinal = random(1, 4096, 4)
    (y, final), gradients, _ = evaluate(whole, {"x": x, "weight": weight}, [dy, dfinal])
    rest = partial(causal_conv1d, output_final_state=True, initial_state=x[:, cut - 4 : cut].mT)
    (y_rest, final_rest), gradients_rest, _ = evaluate(rest, {"x": x[:, cut:], "weight": weight}, [dy[:, cut:], dfinal])
    assert_near(y[:, cut:], y_rest, MODULE_TOLERANCE[torch.bfloat16])
    assert_near(gradients["x"][:, cut:], gradients_rest["x"], MODULE_TOLERANCE[torch.bfloat16])
    assert torch.equal(final, final_rest) and torch.equal(final, x[:, -4:].mT)


def test_more_sequences_than_a_second_grid_axis_holds():
    x, weight = random(70000, 2, 64), random(64, 4)
    (expected,), expected_gradients, (dy,) = evaluate(
        convolve, {"x": x.cpu().double(), "weight": weight.cpu().double()}
    )
    packed = partial(convolve, offsets=integers(range(0, 140001, 2)))
    (y,), gradients, _ = evaluate(packed, {"x": x.view(1, -1, 64), "weight": weight}, [dy.view(1, -1, 64)])
    cache = torch.zeros_like(weight).repeat(70000, 1, 1)
    steps = [causal_conv1d_update(x[:, t], cache, weight=weight, activation="silu")[0] for t in range(2)]
    tolerance = MODULE_TOLERANCE[torch.bfloat16]
    assert_near(y.view_as(x), expected, tolerance)
    assert_near(torch.stack(steps, 1), expected, tolerance)
    for name, gradient in expected_gradients.items():
        assert_near(gradients[name].view_as(gradient), gradient, tolerance, name)


def everything(x, taps, weight, offsets):
    y = convolve(rms_norm(x, weight.repeat(16), residual=x), taps, offsets)
    return swiglu(gated_heads(y, weight), y)


def test_a_captured_graph_follows_new_boundaries_and_steps_once():
    x, taps, weight, offsets = random(1, 128, 2048), random(2048, 4), random(128), integers([0, 50, 128])
    cache = random(2, 2048, 4)
    graph = torch.cuda.CUDAGraph()

    def work():
        causal_conv1d_update(x[0, :2], cache, weight=taps, activation="silu")
        return everything(x, taps, weight, offsets)

    work()
    expected_cache = torch.cat([cache[..., 1:], x[0, :2, :, None]], -1)
    with torch.cuda.graph(graph):  # a copy to the host would fail here
        y = work()
    offsets.copy_(integers([0, 100, 128]))
    graph.replay()
    assert torch.equal(cache, expected_cache)
    assert torch.equal(y, everything(x, taps, weight, offsets))


def test_new_lengths_and_packings_compile_nothing_and_never_wait(monkeypatch):
    def train(length, bounds):
        inputs = {"x": random(1, length, 2048), "taps": random(2048, 4), "weight": random(128)}
        function, dy = partial(everything, offsets=bounds and integers(bounds)), random(1, length, 2048)
        torch.cuda.set_sync_debug_mode("error")
        try:
            evaluate(function, inputs, [dy])
        finally:
            torch.cuda.set_sync_debug_mode("default")

    train(512, None)
    train(512, [0, 100, 512])
    compiled = []
    monkeypatch.setattr("triton.knobs.runtime.jit_post_compile_hook", lambda **facts: compiled.append(facts["repr"]))
    for length in (1, 1024, 1025, 3000, 70000):
        train(length, None)
    for sequences in range(1, 21):
        train(1000 + sequences, [0, *sorted(torch.randint(1000, (sequences,)).tolist())])
    assert compiled == []
