"""Calls as other libraries write them. Each case returns what it got and what it should have got."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from fla.modules.conv import causal_conv1d, causal_conv1d_update
from fla.modules.conv.triton.ops import CausalConv1dFunction
from fla.ops.gated_delta_rule.chunk import ChunkGatedDeltaRuleFunction
from fla.ops.gated_delta_rule.fused_recurrent import FusedRecurrentFunction

import fla
from fla.layers.utils import get_unpad_data, index_first_axis, pad_input
from fla.modules import FusedRMSNormGated, ShortConvolution
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from tests.support.compare import assert_near

T, H, K, V = 12, 2, 16, 8
BOUNDS = torch.tensor([0, 5, T], dtype=torch.int32)
PACKED = {"output_final_state": True, "cu_seqlens": BOUNDS}
CALLS = {}


def call(**variants):
    """Lists a case once for each variant, which it gets as its argument."""

    def add(case):
        CALLS.update({f"{case.__name__}-{name}": (case, value) for name, value in variants.items()})

    return add


def op(name, family):
    return getattr(getattr(fla.ops, family), name)


both_forms = call(chunk="chunk", recurrent="fused_recurrent")


def inputs(*gate_channels, length=T):
    """q, k, v, a raw gate, a raw beta, and two states."""
    shapes = [(K,), (K,), (V,), gate_channels, ()]
    return *(torch.randn(1, length, H, *shape) for shape in shapes), torch.randn(2, H, K, V)


def loop(q, k, v, g, beta, states, writes=1):
    """The sequences of BOUNDS, token by token. With a beta it is the delta rule on unit q and k."""
    if beta is not None:
        q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
    outputs, finals = [], []
    for state, start, end in zip(states, BOUNDS[:-1], BOUNDS[1:], strict=True):
        for t in range(start, end):
            state = state * g[0, t].exp().reshape(H, -1, 1)
            for s in range(t * writes, (t + 1) * writes):
                key, value = k[0, s, :, :, None], v[0, s, :, None]
                state = state + key * (value if beta is None else beta[0, s, :, None, None] * (value - key.mT @ state))
            outputs.append((q[0, t, :, None] @ state)[:, 0] / K**0.5)
        finals.append(state)
    return torch.stack(outputs)[None], torch.stack(finals)


def as_transformers_calls(function, *args, **keywords):
    """It drops every keyword that the signature does not name, and the model's own keywords flow in."""
    keywords |= {"attention_mask": "unrelated", "position_ids": "unrelated"}
    names = inspect.signature(function).parameters
    return function(*args, **{name: value for name, value in keywords.items() if name in names})


@call(
    gdn_chunk=("chunk", "gated_delta_rule"),
    gdn_recurrent=("fused_recurrent", "gated_delta_rule"),
    kda_chunk=("chunk", "kda"),
    kda_recurrent=("fused_recurrent", "kda"),
)
def transformers(variant):
    form, family = variant
    q, k, v, g, beta, state = inputs(*[K] * (family == "kda"))
    g, beta = F.logsigmoid(g), beta.sigmoid()
    keywords = {"g": g, "beta": beta, "initial_state": state, "use_qk_l2norm_in_kernel": True, **PACKED}
    return as_transformers_calls(op(f"{form}_{family}", family), q, k, v, **keywords), loop(q, k, v, g, beta, state)


@both_forms
def megatron(form):
    (q, k, v, g, beta, state), (A_log, dt_bias) = inputs(), torch.randn(2, H)
    got = op(f"{form}_gated_delta_rule", "gated_delta_rule")(
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        A_log=A_log,
        dt_bias=dt_bias,
        initial_state=state,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        use_qk_l2norm_in_kernel=True,
        **PACKED,
    )
    return got, loop(q, k, v, -A_log.exp() * F.softplus(g + dt_bias), beta.sigmoid(), state)


@both_forms
def torchtitan_and_verl(form):
    q, k, v, g, beta, state = inputs()
    g, beta = F.logsigmoid(g), beta.sigmoid()
    keywords = {"initial_state": state, "use_qk_l2norm_in_kernel": True, "cu_seqlens_cpu": BOUNDS, "cp_context": None}
    if form == "chunk":
        got = as_transformers_calls(chunk_gated_delta_rule, q, k, v, g, beta, **keywords, **PACKED)
    else:
        got = fused_recurrent_gated_delta_rule(q, k, v, g, beta=beta, **keywords, **PACKED)
    return got, loop(q, k, v, g, beta, state)


@both_forms
def kimi_k3(form):
    (q, k, v, g, beta, state), A_log, dt_bias = inputs(K), torch.randn(H), torch.randn(H * K)
    with pytest.warns(DeprecationWarning, match="state_v_first"):
        o, final = as_transformers_calls(
            op(f"{form}_kda", "kda"),
            q=q,
            k=k,
            v=v,
            g=g,
            beta=beta,
            A_log=A_log,
            dt_bias=dt_bias,
            initial_state=state.mT,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            safe_gate=True,
            use_beta_sigmoid_in_kernel=True,
            lower_bound=-5.0,
            transpose_state_layout=True,
            **PACKED,
        )
    decay = -5 * (A_log.exp()[:, None] * (g + dt_bias.view(H, K))).sigmoid()
    return (o, final.mT), loop(q, k, v, decay, beta.sigmoid(), state)


@call(current=False, kimi_linear=True)
def kda_gate(flat):
    g, A_log, bias, gate = torch.randn(1, T, H, K), torch.randn(H), torch.randn(H * K), op("fused_kda_gate", "kda")
    got = gate(g.flatten(2), A_log.view(1, 1, H, 1), K, g_bias=bias) if flat else gate(g, A_log, bias)
    return [got], [-A_log.exp()[:, None] * F.softplus(g + bias.view(H, K))]


@both_forms
def ling(form):
    q, k, v, _, _, state = inputs()
    g = -torch.rand(H).expand(1, T, H)
    got = op(f"{form}_simple_gla", "simple_gla")(q=q, k=k, v=v, g=g, initial_state=state, **PACKED)
    return got, loop(q, k, v, g, None, state)


@call(two_writes=2)
def delta_product(writes):
    (q, _, _, g, _, state), (_, k, v, _, beta, _) = inputs(), inputs(length=T * writes)
    g, beta = F.logsigmoid(g), beta.sigmoid()
    got = op("chunk_gated_delta_product", "gated_delta_product")(
        q, k, v, g=g, beta=beta, num_householder=writes, initial_state=state, use_qk_l2norm_in_kernel=True, **PACKED
    )
    return got, loop(q, k, v, g, beta, state, writes)


@call(silu="silu", swish="swish", sigmoid="sigmoid")
def gated_norm(activation):
    x, gate = torch.randn(2, T, V)
    norm = FusedRMSNormGated(V, eps=0.1, activation=activation, device="cpu", dtype=torch.float32)
    norm.load_state_dict({"weight": torch.randn(V)})
    return [norm(x, gate)], [
        F.rms_norm(x, [V], norm.weight, 0.1) * (F.sigmoid if activation == "sigmoid" else F.silu)(gate)
    ]


@call(module=True, functions=False)
def prefill_then_decode(as_module):
    x, conv = torch.randn(1, T, V), ShortConvolution(hidden_size=V, kernel_size=4, bias=True, activation="silu")
    shared = {"weight": conv.weight[:, 0], "bias": conv.bias, "activation": "silu"}
    prompt = {"x": x[:, :5], "output_final_state": True, "cu_seqlens": BOUNDS[:2]}
    with torch.no_grad():
        if as_module:
            first, cache = conv(**prompt, cache=None, use_precomputed=False)
            last, _ = conv(x=x[:, 5:6], cache=cache, output_final_state=True, cu_seqlens=None, use_precomputed=True)
        else:
            first, cache = causal_conv1d(**prompt, **shared, cu_seqlens_cpu=BOUNDS[:2], backend="triton")
            last, _ = causal_conv1d_update(x[:, 5:6], cache, **shared)
    expected = F.silu(F.conv1d(F.pad(x[:, :6].mT, (3, 0)), conv.weight, conv.bias, groups=V)).mT
    return (torch.cat([first, last], 1), cache), (expected, x[:, 2:6].mT)


@call(integers=torch.long, booleans=torch.bool)
def kimi_unpadding(dtype):
    mask, x = torch.tensor([[0, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 0]], dtype=dtype), torch.randn(3, 4, H, V)
    indices, cu_seqlens, longest = get_unpad_data(mask)
    lengths = fla.ops.utils.index.prepare_lens_from_mask(mask)
    assert (cu_seqlens.tolist(), lengths.tolist(), longest) == ([0, 2, 2, 5], [2, 0, 3], 3)
    assert cu_seqlens.dtype == lengths.dtype == torch.int32
    packed = index_first_axis(x.flatten(0, 1), indices)
    return (packed, pad_input(packed, indices, 3, 4)), (x[mask.bool()], x * mask[..., None, None])


@pytest.mark.filterwarnings("error:.*unknown keyword")
@pytest.mark.parametrize("name", CALLS)
def test_call(name):
    case, variant = CALLS[name]
    for index, (got, expected) in enumerate(zip(*case(variant), strict=True)):
        assert_near(got, expected, 1e-5, f"result {index}")


@pytest.mark.parametrize("function", [chunk_gated_delta_rule, fused_recurrent_gated_delta_rule, causal_conv1d])
def test_verl_finds_its_keywords_in_the_signature(function):
    assert {"cu_seqlens", "cu_seqlens_cpu", "cp_context"} <= set(inspect.signature(function).parameters)


@pytest.mark.parametrize(
    "function, autograd_class",
    [(chunk_gated_delta_rule, ChunkGatedDeltaRuleFunction), (fused_recurrent_gated_delta_rule, FusedRecurrentFunction)],
)
def test_the_autograd_class_of_a_recurrence_is_the_one_that_runs(function, autograd_class):
    q, k, v, g, beta, _ = inputs()
    o, _ = function(q.requires_grad_(), k, v, g=-g.abs(), beta=beta.sigmoid())
    assert o.grad_fn._forward_cls is autograd_class


def test_the_autograd_class_of_the_convolution_is_the_one_that_runs(kernel_device):
    x = torch.randn(1, T, 64, device=kernel_device, requires_grad=True)
    y, _ = causal_conv1d(x, torch.randn(64, 4, device=kernel_device))
    assert y.grad_fn._forward_cls is CausalConv1dFunction


def test_the_chunked_op_can_be_differentiated_inside_a_custom_op():
    """As torchtitan did. There, PyTorch's own functions record no graph."""

    def gradients(tensors: list[torch.Tensor], do: torch.Tensor) -> list[torch.Tensor]:
        leaves = [x.detach().requires_grad_() for x in tensors]
        with torch.enable_grad():
            o, _ = chunk_gated_delta_rule(*leaves, use_qk_l2norm_in_kernel=True, cu_seqlens=BOUNDS)
            return list(torch.autograd.grad(o, leaves, do))

    q, k, v, g, beta, _ = inputs()
    arguments = [q, k, v, F.logsigmoid(g), beta.sigmoid()], torch.randn_like(v)
    inside = torch.library.custom_op("downstream::gradients", gradients, mutates_args=())
    for got, expected in zip(inside(*arguments), gradients(*arguments), strict=True):
        assert torch.equal(got, expected)
