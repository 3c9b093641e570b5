from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch

from fla.modules.convolution import ShortConvolution, causal_conv1d, causal_conv1d_update
from tests.modules.support import assert_matches, assert_same_bits, each_dtype, evaluate, random
from tests.support.compare import HALF, assert_near
from tests.support.tolerances import MODULE_TOLERANCE


def token_loop(x, weight, bias=None, residual=None, initial_state=None, activation="silu", bounds=None):
    spans = [(0, *span) for span in pairwise(bounds)] if bounds else [(b, 0, x.shape[1]) for b in range(len(x))]
    y, states = x.nan_to_num() * 0, []
    for sequence, (row, start, end) in enumerate(spans):
        window = torch.zeros_like(weight) if initial_state is None else initial_state[sequence]
        for t in range(start, end):
            window = torch.cat([window[:, 1:], x[row, t, :, None]], 1)
            z = (window * weight).sum(1) + (0 if bias is None else bias)
            y[row, t] = (z * z.sigmoid() if activation else z) + (0 if residual is None else residual[row, t])
        states.append(window)
    return y, torch.stack(states)


def make_inputs(batch, length, device, dtype=torch.float32, channels=32, width=4, sequences=None, bare=False):
    shapes = {"x": (batch, length, channels), "weight": (channels, width)}
    if not bare:
        shapes |= {"bias": (channels,), "residual": shapes["x"], "initial_state": (sequences or batch, channels, width)}
    return {name: random(*shape, device=device, dtype=dtype) for name, shape in shapes.items()}


def convolve(activation="silu", bounds=None, offsets_dtype=torch.int64, **inputs):
    offsets = bounds and torch.tensor(bounds, device=inputs["x"].device, dtype=offsets_dtype)
    return causal_conv1d(**inputs, output_final_state=True, activation=activation, cu_seqlens=offsets)


@each_dtype
@pytest.mark.parametrize("length", [1, 3, 64, 66])
def test_dense_rows_match_a_token_loop(device, dtype, length):
    assert_matches(convolve, token_loop, make_inputs(2, length, device, dtype))


def test_plain_call_over_several_chunks_and_channel_blocks(device):
    inputs = make_inputs(1, 131, device, HALF, channels=528, bare=True)
    assert causal_conv1d(**inputs)[1] is None
    assert_matches(partial(causal_conv1d, activation="swish"), lambda **kw: token_loop(**kw)[0], inputs)


@pytest.mark.parametrize(
    ("width", "channels", "activation"), [(1, 5, "silu"), (3, 37, None), (8, 16, "silu"), (9, 8, None)]
)
def test_other_widths(device, width, channels, activation):
    inputs = make_inputs(1, 67, device, channels=channels, width=width)
    assert_matches(partial(convolve, activation), partial(token_loop, activation=activation), inputs)


@pytest.mark.parametrize(
    ("dtype", "offsets_dtype", "bare"), [(torch.float32, torch.int64, False), (HALF, torch.int32, True)]
)
def test_packed_sequences_match_a_token_loop(device, dtype, offsets_dtype, bare):
    bounds = [0, *accumulate([0, 2, 65, 0, 1, 64, 3, 0])]
    inputs = make_inputs(1, bounds[-1], device, dtype, sequences=8, bare=bare)
    ours = partial(convolve, bounds=bounds, offsets_dtype=offsets_dtype)
    assert_matches(ours, partial(token_loop, bounds=bounds), inputs)


def test_unused_tail_is_zero_and_is_never_read(device):
    inputs, bounds = make_inputs(1, 200, device, sequences=2), [0, 50, 100]
    inputs["x"][:, 100:] = inputs["residual"][:, 100:] = torch.nan
    for _ in range(4):  # leaves NaN in the memory that the outputs will be given
        torch.full_like(inputs["x"], torch.nan)
    (y, _), gradients = assert_matches(partial(convolve, bounds=bounds), partial(token_loop, bounds=bounds), inputs)
    for rows in (y, gradients["x"], gradients["residual"]):
        assert not rows[:, 100:].any()


@pytest.mark.parametrize("bounds", [[5, 900, -3], [0, 60, 20], [-(2**40), 2**40, 7]])
def test_unchecked_offsets_stay_in_bounds(device, bounds, monkeypatch):
    monkeypatch.setattr("fla.utils.checks.check_cu_seqlens_values", lambda *args: None)  # as on a GPU
    # NaN surrounds every input, and the weight's gradient sums over all that was read.
    _, gradients, _ = evaluate(partial(convolve, bounds=bounds), make_inputs(1, 70, device, sequences=2))
    assert gradients["weight"].isfinite().all()


@pytest.mark.parametrize(("batch", "length"), [(2, 0), (0, 5)])
def test_no_tokens_hand_the_state_on(device, batch, length):
    inputs = make_inputs(batch, length, device)
    (y, state), gradients, (_, dstate) = evaluate(convolve, inputs)
    assert y.shape == (batch, length, 32)
    assert torch.equal(state, inputs["initial_state"])
    assert torch.equal(gradients["initial_state"], dstate)
    assert not gradients["weight"].any()


@pytest.mark.parametrize("layout", ["slice", "transposed", "expanded"])
def test_strided_output_gradient(device, layout):
    dy = {
        "slice": random(2, 16, 96, device=device)[..., 32:64],
        "transposed": random(2, 32, 16, device=device).mT,
        "expanded": random(32, device=device).expand(2, 16, 32),
    }[layout]
    inputs, dstate = make_inputs(2, 16, device), random(2, 32, 4, device=device)
    gradients = evaluate(convolve, inputs, [dy, dstate])[1]
    for name, expected in evaluate(convolve, inputs, [dy.contiguous(), dstate])[1].items():
        assert_near(gradients[name], expected, MODULE_TOLERANCE[torch.float32], name)


def test_strided_inputs(device):
    inputs = {
        "x": random(2, 16, 96, device=device)[..., 32:64],
        "weight": random(4, 32, device=device).T,
        "bias": random(64, device=device)[::2],
        "residual": random(2, 20, 32, device=device)[:, 4:],
        "initial_state": random(2, 4, 32, device=device).mT,
    }
    assert_matches(convolve, token_loop, inputs)


def test_a_loss_on_the_final_state_alone(device):
    assert_matches(lambda **kw: convolve(**kw)[1], lambda **kw: token_loop(**kw)[1], make_inputs(2, 3, device))


def test_float32_parameters_with_half_inputs(device):
    inputs = make_inputs(1, 9, device, bare=True)
    outputs, gradients = assert_matches(convolve, token_loop, inputs | {"x": inputs["x"].to(HALF)})
    assert [t.dtype for t in (*outputs, gradients["weight"])] == [HALF, HALF, torch.float32]


def test_float64_keeps_its_precision(device):
    inputs, bounds = make_inputs(1, 9, device, torch.float64, sequences=2), [0, 2, 9]
    assert_matches(partial(convolve, bounds=bounds), partial(token_loop, bounds=bounds), inputs)


def test_same_input_same_bits(device):
    inputs = make_inputs(2, 66, device, HALF)
    first = evaluate(convolve, inputs)
    assert_same_bits(first, evaluate(convolve, inputs, first[2]))


def test_a_step_shifts_the_cache_once(device):
    cache = torch.arange(1.0, 5, device=device).repeat(2, 32, 1)
    x, weight = torch.full((2, 32), 5.0, device=device), torch.ones(32, 4, device=device)
    version = cache._version
    y, returned = causal_conv1d_update(x, cache, weight=weight)
    assert returned is cache
    assert cache._version > version  # or autograd would trust a copy that it had saved
    assert cache.flatten(0, 1).unique(dim=0).tolist() == [[2, 3, 4, 5]]
    assert y.unique().tolist() == [14]


@pytest.mark.parametrize(
    ("dtype", "width", "shape", "layout"),
    [(HALF, 4, (3, 1, -1), "dense"), (torch.float32, 3, (1, 3, -1), "pool"), (torch.float32, 3, (3, -1), "transposed")],
)
def test_steps_match_a_token_loop(device, dtype, width, shape, layout):
    inputs = make_inputs(3, 5, device, dtype, channels=272, width=width)
    expected_y, expected_state = token_loop(**{name: t.cpu().double() for name, t in inputs.items()})
    x, weight, bias, residual, cache = inputs.values()
    if layout == "pool":
        cache = cache.repeat_interleave(2, 0)[::2]
    elif layout == "transposed":
        cache = cache.mT.contiguous().mT
    for t in range(5):
        y, _ = causal_conv1d_update(x[:, t].view(shape), cache, residual[:, t].view(shape), weight, bias, "silu")
        assert_near(y, expected_y[:, t].view(shape), MODULE_TOLERANCE[dtype])
    assert torch.equal(cache.cpu().double(), expected_state)


def test_a_step_is_differentiable(device):
    def step(initial_state, **inputs):
        return causal_conv1d_update(cache=initial_state.clone(), activation="silu", **inputs)

    assert_matches(step, token_loop, make_inputs(2, 1, device))


@pytest.mark.parametrize("bounds", [None, [0, 1, 2], [0, 0, 2]])
@torch.no_grad()
def test_module_steps_in_place_with_gradients_off(device, bounds):
    module = ShortConvolution(32, 4, bias=True, device=device)
    x, cache = random(*((1, 2) if bounds else (2, 1)), 32, device=device), random(2, 32, 4, device=device)
    expected_y, expected_state = token_loop(x, module.weight[:, 0], module.bias, None, cache, bounds=bounds)
    y, state = module(x, cache=cache, cu_seqlens=bounds and torch.tensor(bounds, device=device))
    assert state is cache
    assert torch.equal(state, expected_state)
    assert_near(y, expected_y, MODULE_TOLERANCE[torch.float32])


def test_module_continues_from_its_state_and_changes_no_input():
    module, x = ShortConvolution(8, 4, bias=True), random(2, 9, 8)
    mask = torch.arange(9).expand(2, 9) >= torch.tensor([[0], [3]])
    expected = token_loop(x * mask[..., None], module.weight[:, 0], module.bias)[0]
    head, state = module(x[:, :8], mask=mask[:, :8], output_final_state=True, use_precomputed=False)
    before = x.clone(), state.clone()
    last, nothing = module(x[:, 8:], cache=state)
    assert_near(torch.cat([head, last], 1), expected, MODULE_TOLERANCE[torch.float32])
    assert nothing is None
    assert torch.equal(x, before[0]) and x[1, :3].all() and torch.equal(state, before[1])
    assert (module.weight.shape, module.state_size) == ((8, 1, 4), 32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(5, 8)}, ValueError, "`x` must have shape"),
        ({"x": torch.zeros(1, 5, 8, dtype=torch.int64)}, TypeError, "`x` must have dtype"),
        ({"weight": torch.zeros(8, 1, 4)}, ValueError, "`weight` must have shape"),
        ({"weight": torch.zeros(8, 0)}, ValueError, "`weight` needs"),
        ({"bias": torch.zeros(8, device="meta")}, ValueError, "`bias` is on meta"),
        ({"residual": torch.zeros(1, 1, 8)}, ValueError, "`residual` must have shape"),
        ({"initial_state": torch.zeros(1, 8, 3)}, ValueError, "`initial_state` must have shape"),
        ({"activation": "relu"}, ValueError, "`activation`"),
        ({"cu_seqlens": torch.tensor([0, 9])}, ValueError, "`cu_seqlens` ends at 9"),
        ({"cp_context": object()}, TypeError, "`cp_context`"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        causal_conv1d(**{"x": torch.zeros(1, 5, 8), "weight": torch.zeros(8, 4)} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"residual": torch.zeros(2, 2, 8)}, "`residual` must have shape"),
        ({"x": torch.zeros(3, 1, 8)}, "`cache` must have shape"),
        ({"x": torch.zeros(2, 1, 9)}, "`x` must have shape"),
        ({"mask": torch.ones(2, 2)}, "`mask` must have shape"),
        ({"mask": torch.ones(2, 1), "cu_seqlens": torch.tensor([0, 1])}, "`mask` and `cu_seqlens`"),
    ],
)
@torch.no_grad()
def test_a_failed_step_leaves_the_cache(change, message):
    cache = torch.ones(2, 8, 4)
    with pytest.raises(ValueError, match=message):
        ShortConvolution(8, 4)(**{"x": torch.zeros(2, 1, 8), "cache": cache} | change)
    assert cache.all()


def test_unknown_keyword_warns_by_name():
    with pytest.warns(UserWarning, match="output_finl_state"):
        ShortConvolution(8, 4)(torch.zeros(1, 5, 8), output_finl_state=True)
