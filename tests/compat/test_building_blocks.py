"""The modules and helpers that models outside this package are built from."""

import pytest
import torch
import torch.nn.functional as F

from fla.layers.utils import get_unpad_data, pad_input
from fla.modules import GroupNorm, L2Norm, LayerNorm
from fla.modules.activations import ACT2FN, logsigmoid
from fla.modules.l2norm import l2norm
from fla.modules.l2warp import l2_warp
from fla.modules.layernorm_gated import LayerNormGated, RMSNormGated
from fla.modules.token_shift import token_shift
from fla.utils import tensor_cache
from tests.modules.support import assert_matches, each_dtype, random
from tests.support.compare import assert_near

C = 24


def normed(x, weight, bias=0, groups=1, norm=F.layer_norm):
    return torch.cat([norm(part, part.shape[-1:], eps=1e-5) for part in x.chunk(groups, -1)], -1) * weight + bias


def holding(module, **keywords):
    """The module as a function of its inputs and its parameters."""

    def function(**tensors):
        parameters = {name: tensors.pop(name) for name, _ in module.named_parameters()}
        return torch.func.functional_call(module, parameters, kwargs=tensors | keywords, strict=True)

    return function


def gelu(x):
    return x / 2 * (1 + ((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh())


# The reference names the tensors that both are given.
FUNCTIONS = {
    "layer norm": (holding(LayerNorm(C)), lambda x, weight: normed(x, weight)),
    "layer norm with a residual": (
        holding(LayerNorm(C, bias=True), prenorm=True),
        lambda x, residual, weight, bias: (normed(x + residual, weight, bias), x + residual),
    ),
    "group norm": (holding(GroupNorm(3, C, bias=True)), lambda x, weight, bias: normed(x, weight, bias, 3)),
    "group RMS norm": (holding(GroupNorm(3, C, False, is_rms_norm=True)), lambda x: normed(x, 1, 0, 3, F.rms_norm)),
    "gate, then norm": (
        holding(RMSNormGated(C, group_size=8)),
        lambda x, z, weight: normed(x * F.silu(z), weight, 0, 3, F.rms_norm),
    ),
    "norm, then gate": (holding(LayerNormGated(C)), lambda x, z, weight, bias: normed(x, weight, bias) * F.silu(z)),
    "no gate": (holding(RMSNormGated(C)), lambda x, weight: normed(x, weight, norm=F.rms_norm)),
    "l2norm": (L2Norm(eps=3.0), lambda x: x / (x.norm(dim=-1, keepdim=True) ** 2 + 3).sqrt()),
    "token shift": (token_shift, lambda x: F.pad(x, (0, 0, 1, -1)) - x),
    "relu": (lambda x: ACT2FN["relu"](x), lambda x: x.clamp(min=0)),
    "sqrelu": (ACT2FN["sqrelu"], lambda x: x.clamp(min=0) ** 2),
    "sigmoid": (ACT2FN["sigmoid"], lambda x: 1 / (1 + (-x).exp())),
    "silu": (ACT2FN["silu"], lambda x: x * x.sigmoid()),
    "swish": (ACT2FN["swish"], lambda x: x * x.sigmoid()),
    "logsigmoid": (ACT2FN["logsigmoid"], lambda x: x.sigmoid().log()),
    "logsigmoid with a temperature": (lambda x: logsigmoid(x, 16), lambda x: x.sigmoid().log() / 16),
    "gelu": (ACT2FN["gelu"], gelu),
    "bias_gelu": (ACT2FN["bias_gelu"], lambda x, bias: gelu(x + bias)),
}


@each_dtype
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients(name, dtype):
    function, reference = FUNCTIONS[name]
    names = reference.__code__.co_varnames[: reference.__code__.co_argcount]
    tensors = {name: random(*(() if name in ("weight", "bias") else (2, 7)), C, dtype=dtype) for name in names}
    outputs, _ = assert_matches(function, reference, tensors)
    assert all(y.dtype == dtype for y in outputs)


def test_l2norm_keeps_zero_and_does_not_overflow():
    y = l2norm(torch.tensor([[0.0, 0.0], [3e4, 4e4]], dtype=torch.float16), output_dtype=torch.float32)
    torch.testing.assert_close(y, torch.tensor([[0.0, 0.0], [0.6, 0.8]]))


def test_token_shift_starts_each_packed_sequence_from_its_cache(device):
    def reference(x, cache):
        before = torch.cat([cache[:1], x[0, :2], cache[2:], x[0, 3:-1]])
        return before - x, torch.stack([x[0, 2], cache[1], x[0, -1]])

    bounds = torch.tensor([0, 3, 3, 7], device=device)
    tensors = {"x": random(1, 7, C, device=device), "cache": random(3, C, device=device)}
    assert_matches(lambda x, cache: token_shift(x, bounds, cache, True), reference, tensors)


@pytest.mark.parametrize("factor", [(), (0.5,)])
def test_l2_warp_changes_only_the_gradient(factor):
    logits = torch.randn(2, 3, 5, dtype=torch.float64, requires_grad=True)
    loss = l2_warp(logits.sum(), logits, *factor)
    assert loss == logits.sum()
    largest = logits.where(logits == logits.amax(-1, keepdim=True), 0)
    assert_near(torch.autograd.grad(loss, logits)[0] - 1, largest * (*factor, 1e-4)[0] / 6, 1e-9)


def test_tensor_cache_reuses_a_result_only_while_it_is_right():
    times = tensor_cache(lambda x, factor=2: x * factor)
    x = torch.ones(2)
    assert times(x) is times(x)
    assert times(x, factor=3) is times(x, factor=3)
    assert times(x, factor=4).tolist() == [4, 4]
    times(x).zero_()
    assert times(x).tolist() == [2, 2]
    assert times(x.add_(1)).tolist() == [4, 4]
    with torch.inference_mode():
        y = torch.ones(2)
        assert (times(y).tolist(), times(y.add_(1)).tolist()) == ([2, 2], [4, 4])
    x.requires_grad_()
    for _ in range(2):
        times(x, x).sum().backward()
    assert x.grad.tolist() == [8, 8]
    assert torch.compile(times, backend="eager", fullgraph=True)(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda: GroupNorm(5, C), "`num_groups` must divide the 24 channels"),
        (lambda: RMSNormGated(C, group_size=5), "`group_size` must divide the 24 channels"),
        (lambda: RMSNormGated(C)(torch.ones(2, C), torch.ones(C)), "`z` must have shape"),
        (lambda: LayerNorm(C)(torch.ones(2, 3)), "`weight` must have shape"),
        (lambda: token_shift(torch.ones(2, 3, C), cache=torch.ones(1, C)), r"`cache` must have shape \[2, 24\]"),
        (lambda: l2_warp(torch.ones(2), torch.ones(2, 3)), "`loss` must be one number"),
        (lambda: get_unpad_data(torch.ones(2, 1, 3, 3)), r"`mask` must have shape \[B, T\]"),
        (lambda: pad_input(torch.ones(1, 3, C), torch.arange(3), 2, 2), "`indices` must have shape"),
    ],
)
def test_bad_input_is_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
