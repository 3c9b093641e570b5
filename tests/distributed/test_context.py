"""With a `cp_context`, an op gives the results and gradients of the unsplit call."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from fla import ops
from fla.modules.convolution import causal_conv1d
from fla.modules.token_shift import token_shift, token_shift_cp
from fla.ops.cp import FLACPContext
from fla.ops.cp.comm import conv_cp_send_recv_bwd, conv_cp_send_recv_fwd
from fla.ops.cp.context import build_cp_context
from fla.ops.gdn2 import chunk_gdn2
from tests.distributed.ranks import on_ranks
from tests.support.compare import assert_near

# For four ranks: one document; borders crossed once; none crossed; and one that starts at a border, with an empty one.
LAYOUTS = [[0, 8], [0, 3, 5, 8], [0, 2, 4, 6, 8], [0, 2, 2, 7, 8]]


def shifted(x, cu_seqlens=None, cp_context=None):
    return [token_shift(x, cu_seqlens) if cp_context is None else token_shift_cp(x, cp_context)]


def calls(length, keys, values, device, dtype):
    """(function, its tensors by token, its parameters). Decays are slow, so that the first rank matters to the last."""

    def draw(*shape, steps=1):
        return torch.randn(1, length * steps, *shape).to(device, dtype)

    def unit(steps=1):
        return F.normalize(draw(2, keys, steps=steps), dim=-1)

    def decay(*shape):
        return -draw(*shape).abs() / length

    def rate(*shape, steps=1):
        return draw(*shape, steps=steps).sigmoid() * min(1, keys / length)

    qkv = {"q": unit(), "k": unit(), "v": draw(4, values)}
    head, channel = qkv | {"g": decay(4), "beta": rate(4)}, qkv | {"g": decay(4, keys), "beta": rate(4)}
    low_rank = {"k": unit(), "v": draw(2, values), "a": -qkv["k"], "b": qkv["k"] * rate(2, 1)}
    product = {"q": unit(), "k": unit(2), "v": draw(4, values, steps=2), "g": decay(4), "beta": rate(4, steps=2)}
    raw = partial(ops.chunk_gated_delta_rule, use_gate_in_kernel=True, use_qk_l2norm_in_kernel=True, state_v_first=True)
    taps = {"weight": torch.randn(16, 4).to(device), "bias": torch.randn(16).to(device)}
    return [
        (raw, head | {"g": draw(4)}, {"A_log": torch.full([4], 1 / length, device=device).log()}),
        (ops.chunk_kda, channel, {}),
        (ops.chunk_gla, qkv | {"g": decay(4, keys)}, {}),
        (partial(causal_conv1d, activation="silu"), {"x": draw(16), "residual": draw(16)}, taps),
        (shifted, {"x": draw(16)}, {}),
        (ops.chunk_simple_gla, qkv | {"g": decay(4)}, {}),
        (ops.fused_recurrent_gated_delta_rule, head | {"gk": decay(4, keys)}, {}),
        (partial(ops.chunk_gated_delta_product, num_householder=2), product, {}),
        (chunk_gdn2, qkv | {"g": decay(4, keys), "b": rate(4, keys), "w": rate(4, values)}, {}),
        (ops.chunk_dplr_delta_rule, low_rank | {"q": unit(), "gk": decay(2, keys)}, {}),
        (ops.chunk_rwkv7, low_rank | {"r": unit(), "w": decay(2, keys)}, {}),
        (ops.chunk_precond_gated_delta_rule, head | {"g_atk": decay(2), "beta_atk": rate(2)}, {}),
        (ops.chunk_precond_kda, channel | {"g_atk": decay(4), "beta_atk": rate(4)}, {}),
    ]


def split_equals_whole(layouts, which=slice(None), keys=8, values=6, device="cpu", dtype=torch.float32, tolerance=2e-5):
    def own(x):
        return x.chunk(dist.get_world_size(), 1)[dist.get_rank()]

    for bounds in layouts:
        offsets = torch.tensor(bounds, device=device)
        context = build_cp_context(offsets, dist.group.WORLD)
        for function, tokens, parameters in calls(bounds[-1], keys, values, device, dtype)[which]:
            whole = {name: x.clone().requires_grad_() for name, x in (tokens | parameters).items()}
            part = {name: (own(x) if name in tokens else x).detach().requires_grad_() for name, x in whole.items()}
            expected, actual = function(**whole, cu_seqlens=offsets)[0], function(**part, cp_context=context)[0]
            upstream, label = torch.randn(expected.shape).to(expected), f"{function} on {bounds}"
            expected.backward(upstream)
            actual.backward(own(upstream))
            assert_near(actual, own(expected), tolerance, label)
            for name, x in part.items():
                gradient = torch.zeros_like(whole[name])
                (own(gradient) if name in tokens else gradient).copy_(x.grad)
                dist.all_reduce(gradient)
                assert_near(gradient, whole[name].grad, tolerance, f"{name} of {label}")


def test_split_equals_whole():
    on_ranks(4, split_equals_whole, LAYOUTS)


@pytest.mark.slow
def test_a_scan_of_several_rounds():
    on_ranks(7, split_equals_whole, [[0, 7], [0, 1, 14], [0, 100, 490]], slice(4))


@pytest.mark.gpu
@pytest.mark.slow
def test_split_equals_whole_on_the_kernels():
    on_ranks(3, split_equals_whole, [[0, 70, 600]], slice(4), 64, 64, "cuda", torch.bfloat16, 2e-2)


def read_and_misuse():
    rank, group = dist.get_rank(), dist.group.WORLD
    offsets = torch.tensor([0, 3, 7, 12], dtype=torch.int32)
    context = build_cp_context(cu_seqlens=offsets, cu_seqlens_cpu=offsets, group=group, conv1d_kernel_size=4)
    assert isinstance(context, FLACPContext) and context.group is group and context.conv1d_kernel_size == 4
    assert context.cu_seqlens.tolist() == context.cu_seqlens_cpu.tolist() == [[0, 3, 6], [0, 1, 6]][rank]
    assert context.pre_num_conv_tokens == [0, 3][rank]
    tails = torch.full((3, 5), rank + 1.0)
    assert torch.equal(conv_cp_send_recv_fwd(tails, group), torch.full((3, 5), [0.0, 1.0][rank]))
    assert torch.equal(conv_cp_send_recv_bwd(tails, group), torch.full((3, 5), [2.0, 0.0][rank]))

    x, g = torch.randn(1, 6, 2, 4), -torch.rand(1, 6, 2)
    for keywords in ({"initial_state": torch.zeros(2, 2, 4, 4)}, {"output_final_state": True}, {"gv": x}):
        with pytest.raises(ValueError, match=f"`cp_context` cannot be combined with `{next(iter(keywords))}`"):
            ops.fused_recurrent_gated_delta_rule(x, x, x, g, cp_context=context, **keywords)
    with pytest.raises(ValueError, match=r"gives this rank \[1, 6\] tokens"):
        causal_conv1d(torch.randn(1, 12, 4), torch.randn(4, 4), cp_context=context)
    for bounds, message in (
        ([0, 7], "multiple of the 2 ranks"),
        ([0, 5, 3, 8], "must not decrease"),
        ([0], "must end"),
    ):
        with pytest.raises(ValueError, match=message):
            build_cp_context(torch.tensor(bounds), group)


def test_the_context_and_bad_calls():
    on_ranks(2, read_and_misuse)
