"""The mixture of experts against a loop over tokens."""

import copy

import pytest
import torch
import torch.nn.functional as F

from fla.modules.moe import MoE, expert_loads, update_correction_bias
from tests.support.compare import HALF, assert_near

OPTIONS = {
    "plain": {},
    "unnormalised": {"normalize": False, "shared_size": 24, "shared_gate": True},
    "grouped": {"scoring": "sigmoid", "num_groups": 3, "top_groups": 2, "correction_bias": True, "routed_scale": 2.5},
    "clamped": {"swiglu_limit": 0.7, "shared_size": 8},
}


def reference(moe, x, top_k, scoring="softmax", num_groups=1, top_groups=1, normalize=True, routed_scale=1, **rest):
    limit = rest.get("swiglu_limit", torch.inf)

    def expert(token, gate, up, down):
        return down @ (F.silu((gate @ token).clamp(max=limit)) * (up @ token).clamp(-limit, limit))

    outputs = []
    for token in x.flatten(0, -2):
        logits = moe.router.weight @ token
        scores = logits.softmax(0) if scoring == "softmax" else logits.sigmoid()
        merit = (scores + moe.router.correction_bias if rest.get("correction_bias") else scores).tolist()
        groups = [group.tolist() for group in torch.arange(len(merit)).chunk(num_groups)]
        groups.sort(key=lambda group: -sum(sorted(merit[e] for e in group)[-2:]))
        chosen = sorted((e for group in groups[:top_groups] for e in group), key=lambda e: -merit[e])[:top_k]
        y = sum(
            scores[e] * expert(token, *moe.experts.gate_up_proj[e].chunk(2), moe.experts.down_proj[e]) for e in chosen
        )
        y = y * routed_scale / (scores[chosen].sum() if normalize else 1)
        if rest.get("shared_size"):
            gate = (moe.shared_gate.weight @ token).sigmoid() if rest.get("shared_gate") else 1
            y = y + gate * expert(token, *moe.shared.parameters())
        outputs.append(y)
    return torch.stack(outputs).view_as(x)


def assert_moe_matches_loop(device, dtype, tolerance, width, size, tokens, options):
    moe = MoE(width, 6, 2, size, initializer_range=0.2, **options)
    if moe.router.correction_bias is not None:
        moe.router.correction_bias.normal_(0, 0.3)[4] = -9  # an expert with no token
    moe, x = moe.to(device, dtype), torch.randn(2, tokens, width).to(device, dtype).requires_grad_()
    exact, wide, dy = copy.deepcopy(moe).cpu().double(), x.detach().cpu().double().requires_grad_(), torch.randn_like(x)
    (y, logits), wanted = moe(x), reference(exact, wide, 2, **options)
    assert y.dtype == dtype and logits.dtype == torch.promote_types(dtype, torch.float32)
    assert_near(logits, wide @ exact.router.weight.T, 1e-6)
    assert_near(y, wanted, tolerance)
    found = torch.autograd.grad(y, [x, *moe.parameters()], dy)
    for a, b in zip(found, torch.autograd.grad(wanted, [wide, *exact.parameters()], dy.cpu().double()), strict=True):
        assert_near(a, b, tolerance)


@pytest.mark.parametrize("name", OPTIONS)
def test_options(name):
    assert_moe_matches_loop("cpu", torch.float32, 1e-5, 32, 16, 9, OPTIONS[name])


@pytest.mark.parametrize(
    ("dtype", "tolerance", "width", "size", "tokens"),
    [
        (torch.float32, 1e-5, 37, 21, 3),
        (HALF, 2e-2, 136, 72, 1),
        pytest.param(HALF, 2e-2, 136, 72, 100, marks=pytest.mark.slow),
        pytest.param(HALF, 2e-2, 37, 21, 100, marks=pytest.mark.slow),
        pytest.param(torch.float32, 1e-5, 136, 72, 100, marks=pytest.mark.slow),
    ],
)
def test_sizes_and_types(device, dtype, tolerance, width, size, tokens):
    assert_moe_matches_loop(device, dtype, tolerance, width, size, tokens, OPTIONS["grouped"])


def test_float64():
    assert_moe_matches_loop("cpu", torch.float64, 1e-12, 16, 8, 4, {})


def test_no_tokens(device):
    moe = MoE(16, 4, 2, 8).to(device)
    y, logits = moe(torch.zeros(2, 0, 16, device=device))
    y.sum().backward()
    assert y.shape == (2, 0, 16) and logits.shape == (2, 0, 4) and not moe.experts.down_proj.grad.any()


def test_routing_stays_in_float32():
    moe, x = MoE(16, 4, 2, 8, correction_bias=True, initializer_range=0.3), torch.randn(50, 16)
    y, logits = moe(x)
    with torch.autocast("cpu", torch.bfloat16):
        rounded, same = moe(x)
    assert torch.equal(same, logits) and rounded.dtype == torch.bfloat16
    assert_near(rounded, y, 2e-2)
    moe.router.correction_bias.fill_(1.001)
    assert torch.equal(moe.bfloat16().router.correction_bias, torch.full([4], 1.001))


def test_the_bias_update_evens_out_the_load_of_real_tokens():
    moe = MoE(16, 8, 2, 8, scoring="sigmoid", correction_bias=True, initializer_range=0.2)
    logits, mask = [moe(torch.randn(600, 16) + 1)[1]], torch.arange(600) < 400
    before = expert_loads(moe, logits, mask)
    assert torch.equal(before[0], logits[0][:400].topk(2).indices.flatten().bincount(minlength=8))
    update_correction_bias(moe, before, 0.25)
    assert torch.equal(moe.router.correction_bias, 0.25 * (100 - before[0]).sign())
    for _ in range(300):
        update_correction_bias(moe, expert_loads(moe, logits, mask), 0.004)
    assert (before - 100).abs().max() > 80 and (expert_loads(moe, logits, mask) - 100).abs().max() < 15


@pytest.mark.parametrize(
    "change",
    [
        {"top_k": 9},
        {"top_k": 0},
        {"num_groups": 3},
        {"top_groups": 2},
        {"scoring": "tanh"},
        {"shared_gate": True},
        {"swiglu_limit": 0},
        {"intermediate_size": 1.5},
        {"top_k": 3, "num_groups": 4},
    ],
)
def test_bad_arguments(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        MoE(**{"hidden_size": 16, "num_experts": 8, "top_k": 2, "intermediate_size": 8} | change)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 4096])
def test_a_cuda_graph_follows_new_routes_and_gives_the_same_bits(tokens):
    moe, x = MoE(136, 6, 2, 72).cuda().bfloat16(), torch.randn(tokens, 136).cuda().bfloat16()
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        moe(x)
        with torch.cuda.graph(graph):
            y = moe(x)[0]
        x.normal_()
        graph.replay()
        assert torch.equal(y, moe(x)[0])


def workload():
    """Every kernel, for `tests.support.ahead_of_time`."""
    for dtype in (torch.bfloat16, torch.float32):
        for tokens in (1, 256):
            MoE(2048, 16, 8, 64).to(dtype)(torch.randn(tokens, 2048, dtype=dtype, requires_grad=True))[
                0
            ].sum().backward()
