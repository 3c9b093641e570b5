"""Ops and modules under `torch.func` and forward-mode AD: the result is right, or the call is refused."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

from fla.modules.activations import swiglu, swiglu_linear
from fla.modules.convolution import causal_conv1d, causal_conv1d_update
from fla.modules.fused_cross_entropy import cross_entropy_loss
from fla.modules.fused_kl_div import fused_kl_div_loss
from fla.modules.fused_linear_cross_entropy import fused_linear_cross_entropy_loss, token_log_probs
from fla.modules.l2norm import l2norm
from fla.modules.moe import MoE
from fla.modules.norm import rms_norm
from fla.modules.rotary import RotaryEmbedding
from fla.ops.attn import parallel_attn
from fla.ops.attnres import fused_attnres
from fla.ops.gla import chunk_gla
from tests.ops.families.case import Sample
from tests.ops.families.support import chunked, each_case, exact
from tests.ops.softmax import cases as softmax
from tests.support.compare import assert_near
from tests.support.tiny_models import tiny_model, tokens
from tests.support.tolerances import EXACT, OP_TOLERANCE

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`", "ignore:There is a performance drop")


def as_function(case, sample):
    """The output as a function of a dict of the floating-point arguments, and that dict."""
    given = sample.tokens | sample.shared
    inputs = {name: x for name, x in given.items() if torch.is_tensor(x) and x.is_floating_point()}

    def function(changed):
        tokens, shared = ({n: changed.get(n, x) for n, x in part.items()} for part in (sample.tokens, sample.shared))
        return chunked(case)(Sample(tokens, shared, sample.state, sample.offsets))[0]

    return function, inputs


def plain_gradients(loss, inputs):
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    return dict(zip(leaves, torch.autograd.grad(loss(leaves), [*leaves.values()], materialize_grads=True), strict=True))


def assert_tangents_right_or_refused(function, inputs):
    """For each input alone, <u, J t> must equal <J^T u, t>."""
    u = torch.randn_like(function(inputs))
    pulled = plain_gradients(lambda x: (function(x) * u).sum(), inputs)
    for name, x in inputs.items():
        t = torch.randn_like(x)
        try:
            _, pushed = func.jvp(lambda y, name=name: function(inputs | {name: y}), (x,), (t,))
        except NotImplementedError:
            continue
        torch.testing.assert_close((pushed * u).sum(), (pulled[name] * t).sum(), msg=name, rtol=1e-4, atol=1e-5)


def assert_reverse_mode_works(function, inputs):
    def loss(x):
        return function(x).float().square().sum()

    wanted = plain_gradients(loss, inputs)
    value, pull_back = func.vjp(loss, inputs)
    torch.testing.assert_close(func.grad(loss)(inputs), wanted)
    torch.testing.assert_close(pull_back(torch.ones_like(value))[0], wanted)


@each_case()
def test_an_op_in_pytorch(case):
    function, inputs = as_function(case, exact(case, length=3))
    assert_reverse_mode_works(function, inputs)
    assert_tangents_right_or_refused(function, inputs)


@each_case()
def test_vmap_inside_and_outside_grad(case):
    function, inputs = as_function(case, exact(case, length=3))
    pair = {name: torch.stack([x, x / 2]) for name, x in inputs.items()}

    def loss(x):
        return function(x).square().sum()

    each = [plain_gradients(loss, {name: x[n] for name, x in pair.items()}) for n in range(2)]
    wanted = {name: torch.stack([gradients[name] for gradients in each]) for name in inputs}
    torch.testing.assert_close(func.vmap(func.grad(loss))(pair), wanted)
    torch.testing.assert_close(func.grad(lambda x: func.vmap(loss)(x).sum())(pair), wanted)


@pytest.mark.slow
@each_case("kernels")
def test_an_op_on_the_kernels(kernel_device, case):
    sample = Sample.of(case, length=3, dtype=torch.bfloat16, **{"H": 1, "K": 16, "V": 16} | case.kernel_sizes)
    function, inputs = as_function(case, sample.map(lambda x: x.to(kernel_device)))
    wanted = plain_gradients(lambda x: function(x).float().sum(), inputs)
    for name, gradient in func.grad(lambda x: function(x).float().sum())(inputs).items():
        torch.testing.assert_close(gradient, wanted[name], rtol=0.03, atol=0.03 * wanted[name].abs().max() + 1e-3)
    if case.family not in ("momentum_delta_rule", "titans", "ttt"):  # see test_higher_derivatives.py
        with pytest.raises(NotImplementedError):
            func.jvp(function, (inputs,), (inputs,))


@pytest.mark.parametrize("case", softmax.CASES, ids=lambda case: case.name)
def test_softmax_attention(case):
    given = case.inputs(1, 6)
    inputs = {name: x for name, x in given.items() if x.is_floating_point()}
    assert_reverse_mode_works(lambda changed: case.run(given | changed)[0], inputs)
    assert_tangents_right_or_refused(lambda changed: case.run(given | changed)[0], inputs)


def test_softmax_attention_on_the_kernels(kernel_device):
    x = torch.randn(2, 1, 4, 1, 16, device=kernel_device).half()

    def loss(x):
        return parallel_attn(x, x, x, window_size=2).float().square().sum()

    wanted = torch.stack([plain_gradients(lambda given: loss(given["x"]), {"x": each})["x"] for each in x])
    assert_near(func.vmap(func.grad(loss))(x), wanted, OP_TOLERANCE[torch.float16])
    assert_near(func.grad(lambda x: func.vmap(loss)(x).sum())(x), wanted, OP_TOLERANCE[torch.float16])


def labels(x):
    return torch.arange(4, device=x.device)[None]


MODULES = {
    "norm": lambda x, w: rms_norm(x, w[0], residual=x.flip(1)),
    "l2norm": lambda x, w: l2norm(x) * w[0],
    "convolution": lambda x, w: causal_conv1d(x, w[:, :4], activation="silu")[0],
    "swiglu": lambda x, w: swiglu_linear(swiglu(x, x.flip(1)), x, w),
    "rotary": lambda x, w: RotaryEmbedding(8).forward(x[:, :, None], x[:, :, None])[0] * w[0],
    "attnres": lambda x, w: fused_attnres(w[0], [x, x.flip(1)], w[1]),
    "cross entropy": lambda x, w: cross_entropy_loss(x @ w, labels(x), inplace_backward=True)[0],
    "linear cross entropy": lambda x, w: fused_linear_cross_entropy_loss(x, labels(x), w),
    "log probabilities": lambda x, w: token_log_probs(x, labels(x), w),
    "divergence": lambda x, w: fused_kl_div_loss(x, torch.ones_like(x).cumsum(2), w, torch.eye(16, device=x.device)),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module(device, name):
    inputs = {"x": torch.randn(1, 4, 16, device=device), "w": torch.randn(16, 16, device=device) / 4}
    assert_reverse_mode_works(lambda given: MODULES[name](**given), inputs)
    assert_tangents_right_or_refused(lambda given: MODULES[name](**given), inputs)


def test_experts(device):
    moe = MoE(16, 4, 2, 16, initializer_range=0.3).to(device)
    x, parameters = torch.randn(3, 16, device=device), {name: p.detach() for name, p in moe.named_parameters()}
    assert_reverse_mode_works(lambda given: func.functional_call(moe, given, x)[0], parameters)
    assert_tangents_right_or_refused(lambda given: func.functional_call(moe, given, x)[0], parameters)


def test_the_in_place_convolution_refuses_tangents(kernel_device):
    x, cache, weight = (torch.randn(shape, device=kernel_device) for shape in ((1, 8), (1, 8, 4), (8, 4)))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        causal_conv1d_update(forward_ad.make_dual(x, x.clone()), cache, weight=weight)


def attend(x):
    return chunk_gla(x, x, x, -x.abs())[0].square().sum()


@pytest.mark.parametrize(
    "transform",
    [
        func.jacfwd,
        func.hessian,
        lambda f: func.jacfwd(lambda x: func.vmap(f)(x[None])),
        lambda f: func.jacrev(func.grad(f)),
        pytest.param(
            lambda f: torch.compile(lambda x: func.jvp(f, (x,), (x,)), backend="aot_eager"), marks=pytest.mark.slow
        ),
    ],
    ids=["jacfwd", "hessian", "over vmap", "reverse twice", "compiled"],
)
def test_what_has_no_formula_is_refused(transform):
    with pytest.raises(RuntimeError, match=r"has no (forward-mode|second) derivative"):
        transform(attend)(torch.randn(1, 2, 1, 4))


def test_functionalize():
    x = torch.randn(1, 2, 1, 4)
    assert torch.equal(func.functionalize(attend)(x), attend(x))


def test_a_fused_loss_refuses_a_second_derivative():
    x, weight = torch.randn(1, 4, 16), torch.randn(16, 16)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        func.jacrev(func.grad(lambda x: fused_linear_cross_entropy_loss(x, labels(x), weight)))(x)


@pytest.mark.parametrize("loss", [{}, {"fuse_cross_entropy": False, "fuse_linear_cross_entropy": True}], ids=str)
def test_per_sample_gradients_of_a_model(device, loss):
    model, ids = tiny_model(num_hidden_layers=1, **loss).train().to(device), tokens(2, 5, device)
    parameters = {name: p.detach() for name, p in model.named_parameters()}

    def of_one(parameters, row):
        return func.functional_call(model, parameters, row[None], {"labels": row[None], "use_cache": False}).loss

    found = func.vmap(func.grad(of_one), (None, 0))(parameters, ids)
    for name, wanted in plain_gradients(lambda given: of_one(given, ids[1]), parameters).items():
        assert_near(found[name][1], wanted, EXACT, name)
