"""The convolution whose taps depend on the token, against a loop in float64."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from fla.modules.dynamic_conv import DynamicShortConvolution, dynamic_conv1d
from tests.support.compare import assert_near
from tests.support.tolerances import OP_TOLERANCE

WIDTH, RANK = 4, 8


def loop(x, h, w1, w2, bias, residual, state, *, offsets, silu):
    activation = F.silu if silu else torch.clone
    taps = (activation(h @ w1.T) @ w2.T + bias).unflatten(2, (-1, WIDTH)).flatten(0, 1)
    y, finals = torch.zeros_like(x).flatten(0, 1), []
    for window, (start, end) in zip(state, pairwise(offsets), strict=True):
        for t in range(start, end):
            window = torch.cat([window[:, 1:], x.flatten(0, 1)[t, :, None]], 1)
            y[t] = activation((taps[t] * window).sum(1)) + residual.flatten(0, 1)[t]
        finals.append(window)
    return y.view_as(x), torch.stack(finals)


@pytest.mark.parametrize(
    ("dtype", "channels", "packed", "silu", "trains_state"),
    [
        (torch.bfloat16, 128, True, True, False),
        (torch.float32, 20, False, False, False),
        (torch.float32, 20, True, True, True),
    ],
    ids=str,
)
def test_against_float64(device, dtype, channels, packed, silu, trains_state):
    offsets, batch = ([0, 2, 2, 69], 1) if packed else ([0, 70, 140], 2)
    x, h, residual = torch.randn(3, batch, 70, channels)
    w1, w2 = torch.randn(RANK, channels) / channels**0.5, torch.randn(channels * WIDTH, RANK) / 4
    tensors = (
        x,
        h,
        w1,
        w2,
        torch.randn(channels * WIDTH) / 2,
        residual,
        torch.randn(len(offsets) - 1, channels, WIDTH),
    )
    name, cu_seqlens = "silu" if silu else None, torch.tensor(offsets, device=device) if packed else None
    upstream = [torch.randn_like(t).to(dtype) for t in (x, tensors[-1])]

    def run(function, precision):
        inputs = [t.to(device, dtype).to(precision).detach() for t in tensors]
        leaves = [t.requires_grad_() for t in (inputs if trains_state else inputs[:-1])]
        outputs = function(*inputs)
        return *outputs, *torch.autograd.grad(outputs, leaves, [dy.to(device, precision) for dy in upstream])

    found = run(lambda *t: dynamic_conv1d(*t[:5], name, *t[5:], True, name, cu_seqlens), dtype)
    wanted = run(lambda *t: loop(*t, offsets=offsets, silu=silu), torch.float64)
    for index, (actual, exact) in enumerate(zip(found, wanted, strict=True)):
        assert actual.dtype == dtype
        assert_near(actual, exact, OP_TOLERANCE[dtype], str(index))


@pytest.mark.parametrize("hooked", [False, True])
def test_the_module_continues_from_its_cache(hooked):
    module, (x, h) = DynamicShortConvolution(6, WIDTH, RANK, "silu", "silu").double(), torch.randn(2, 2, 9, 6).double()
    for parameter in module.parameters():
        parameter.detach().normal_()
    weights = [module.state_dict()[key].clone() for key in ("proj.0.weight", "proj.2.weight", "proj.2.bias")]
    if hooked:  # an adapter changes what a projection returns, and not its weight
        module.proj[2].register_forward_hook(lambda _, __, y: y + 1)
        weights[2] += 1
    wanted, last = loop(x, h, *weights, 0 * x, x.new_zeros(2, 6, WIDTH), offsets=[0, 9, 18], silu=True)
    with torch.no_grad():
        head, cache = module(x[:, :2], output_final_state=True, h=h[:, :2])
        steps = [module(x[:, t : t + 1], cache=cache, h=h[:, t : t + 1])[0] for t in range(2, 9)]
    torch.testing.assert_close([torch.cat([head, *steps], 1), cache], [wanted, last])
    torch.testing.assert_close(module(x)[0], module(x, h=x)[0])


def test_one_graph(device):
    module, x = DynamicShortConvolution(20, WIDTH, RANK, device=device), torch.randn(2, 5, 20, device=device)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    found, wanted = (torch.autograd.grad(run(x)[0].square().sum(), module.parameters()) for run in (compiled, module))
    torch.testing.assert_close(found, wanted)


def test_bad_arguments_are_named():
    module, x = DynamicShortConvolution(6, WIDTH), torch.randn(2, 1, 6)
    for name, keywords in {"cache": {"cache": x}, "h": {"h": x[:1]}, "residual": {"residual": x[0]}}.items():
        with pytest.raises(ValueError, match=f"`{name}`"):
            module(x, **keywords)
    with pytest.raises(ValueError, match="`dynamic_activation`"):
        DynamicShortConvolution(6, WIDTH, dynamic_activation="relu")
    with pytest.raises(ValueError, match="`dynamic_proj_w2`"):
        dynamic_conv1d(x, x, torch.ones(2, 6), torch.ones(7, 2), None)
