import hashlib
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from fla.layers import GatedDeltaNet
from fla.models.utils import Cache
from fla.modules import ShortConvolution
from tests.support.compare import assert_near
from tests.support.tolerances import EXACT

SMALL = {"hidden_size": 32, "head_dim": 16, "num_heads": 2, "layer_idx": 0}
ON_GPU = {"hidden_size": 128, "head_dim": 64, "num_heads": 2, "expand_v": 1, "layer_idx": 0}


def reference(layer, x, gate=F.silu):
    """The layer's definition, token by token in float64. Returns the output and the V-first state."""
    x, weights = x.double(), {name: parameter.double() for name, parameter in layer.named_parameters()}

    def front(name, heads):
        y = F.linear(x, weights[f"{name}_proj.weight"])
        if layer.use_short_conv:
            padded = F.pad(y.mT, (layer.conv_size - 1, 0))
            y = F.conv1d(
                padded, weights[f"{name}_conv1d.weight"], weights.get(f"{name}_conv1d.bias"), groups=y.shape[2]
            ).mT
        return F.silu(y).unflatten(2, (heads, -1)).repeat_interleave(layer.num_v_heads // heads, 2)

    q, k, v = front("q", layer.num_heads), front("k", layer.num_heads), front("v", layer.num_v_heads)
    q, k = (y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt() for y in (q, k))
    decay = (-weights["A_log"].exp() * F.softplus(F.linear(x, weights["a_proj.weight"]) + weights["dt_bias"])).exp()
    beta = F.linear(x, weights["b_proj.weight"]).sigmoid() * (2 if layer.allow_neg_eigval else 1)
    state, outputs = x.new_zeros(len(x), layer.num_v_heads, v.shape[3], k.shape[3]), []
    for t in range(x.shape[1]):
        state = state * decay[:, t, :, None, None]
        error = v[:, t, :, :, None] - state @ k[:, t, :, :, None]
        state = state + beta[:, t, :, None, None] * error * k[:, t, :, None]
        outputs.append((state @ q[:, t, :, :, None])[..., 0] / k.shape[3] ** 0.5)
    o = F.rms_norm(torch.stack(outputs, 1), v.shape[3:], weights["o_norm.weight"], 1e-5).flatten(2)
    o = o * gate(F.linear(x, weights["g_proj.weight"])) if layer.use_gate else o
    return F.linear(o, weights["o_proj.weight"]), state


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_v_heads": 6, "expand_v": 0.5, "allow_neg_eigval": True, "conv_bias": True, "conv_size": 2},
        {"use_gate": False, "use_short_conv": False, "mode": "fused_recurrent"},
        {"output_gate_activation": "sigmoid"},
    ],
    ids=["default", "grouped", "bare", "sigmoid"],
)
def test_output_state_and_gradients_follow_the_definition(options):
    layer, x, cache = GatedDeltaNet(**SMALL, **options), torch.randn(2, 70, 32, requires_grad=True), Cache()
    output, weights, returned = layer(x, past_key_values=cache, use_cache=True)
    expected, state = reference(layer, x, torch.sigmoid if "output_gate_activation" in options else F.silu)
    assert weights is None and returned is cache and cache.get_seq_length() == 70
    assert_near(output, expected, EXACT)
    assert_near(cache[0]["recurrent_state"], state, EXACT)
    inputs = {"x": x, **dict(layer.named_parameters())}
    ours, theirs = (torch.autograd.grad(y.square().sum(), list(inputs.values())) for y in (output, expected))
    for name, actual, wanted in zip(inputs, ours, theirs, strict=True):
        assert_near(actual, wanted, 1e-4, name)


@pytest.mark.parametrize("lengths", [[5], [5, 8]])
def test_left_padding_with_a_convolution_bias(lengths, device):
    layer = GatedDeltaNet(**(ON_GPU if device.type == "cuda" else SMALL), conv_bias=True).to(device)
    x, cache = torch.randn(len(lengths), 9, layer.hidden_size, device=device), Cache()
    mask = torch.arange(8, -1, -1, device=device) <= torch.tensor(lengths, device=device)[:, None]
    with torch.no_grad():
        first = layer(x[:, :8].masked_fill(~mask[:, :8, None], torch.nan), mask[:, :8], cache, True)[0]
        output = torch.cat([first, layer(x[:, 8:], mask, cache, True)[0]], 1)
    assert not output[~mask].any()
    for row, real in enumerate(mask):
        assert_near(output[row, real], reference(layer, x[row, real][None])[0][0], EXACT)


def test_unused_tail_gives_zeros():
    layer, x = GatedDeltaNet(**SMALL, conv_bias=True), torch.randn(1, 128, 32, requires_grad=True)
    output = layer(x, cu_seqlens=torch.tensor([0, 50, 100]))[0]
    output.sum().backward()
    assert output[:, :100].all() and not output[:, 100:].any() and not x.grad[:, 100:].any()


def test_bad_calls_are_named():
    layer, x = GatedDeltaNet(32, head_dim=16), torch.randn(1, 3, 32)
    with pytest.raises(ValueError, match="layer_idx"):
        layer(x, past_key_values=Cache())
    with pytest.raises(TypeError, match="past_key_values"):
        layer(x, past_key_values=())
    with pytest.raises(ValueError, match="hidden_states"):
        layer(x[..., :31])
    with pytest.warns(UserWarning, match="num_head`"):
        GatedDeltaNet(32, head_dim=16, num_head=2)


def digest_of_a_training_step(where):
    torch.manual_seed(0)
    layer = GatedDeltaNet(**ON_GPU).to(where, torch.bfloat16 if where == "cuda" else torch.float32)
    output = layer(torch.randn(2, 512, 128).to(layer.A_log))[0]
    results = [output.detach(), *torch.autograd.grad(output.square().sum(), list(layer.parameters()))]
    return hashlib.sha256(b"".join(x.float().cpu().numpy().tobytes() for x in results)).hexdigest()


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_same_input_same_bits(where, monkeypatch):
    assert len({digest_of_a_training_step(where) for _ in range(10)}) == 1
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    program = (
        f"import torch; torch.use_deterministic_algorithms(True); from {__name__} import digest_of_a_training_step; "
        f"print(digest_of_a_training_step({where!r}))"
    )
    first, second = (subprocess.check_output([sys.executable, "-c", program], text=True) for _ in range(2))
    assert first == second and len(first.strip()) == 64


@pytest.mark.gpu
def test_new_lengths_and_packings_reuse_the_kernels(monkeypatch):
    import triton

    layer, compiled = GatedDeltaNet(**ON_GPU).to("cuda", torch.bfloat16), []

    def train(length, cu_seqlens=None):
        x = torch.randn(1, length, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        layer(x, cu_seqlens=cu_seqlens)[0].sum().backward()
        assert x.grad.isfinite().all()

    def packing(length):
        cuts = torch.randint(0, length, (int(torch.randint(1, 40, ())),)).sort().values
        return F.pad(F.pad(cuts, (1, 0)), (0, 1), value=length).cuda()

    train(512)
    train(512, packing(512))
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda *, fn, **_: compiled.append(fn.name))
    for length in (1024, 1025, 3000, 70000):
        train(length)
    for length in torch.randint(100, 5000, (20,)).tolist():
        train(length, packing(length))
    print("compiled after the first two calls:", compiled)
    assert len(compiled) <= 8, compiled
    compiled.clear()
    ShortConvolution(72, 5, device="cuda")(torch.randn(1, 9, 72, device="cuda"))
    assert compiled, "the hook should have seen a kernel that no other test uses"


@pytest.mark.gpu
def test_a_captured_call_follows_new_boundaries():
    layer = GatedDeltaNet(**ON_GPU).to("cuda", torch.bfloat16).requires_grad_(False)
    x, bounds = torch.randn(1, 128, 128).to(layer.A_log), torch.tensor([0, 50, 128], device="cuda")
    layer(x, cu_seqlens=bounds)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = layer(x, cu_seqlens=bounds)[0]
    bounds[1] = 100
    graph.replay()
    assert torch.equal(output, layer(x, cu_seqlens=bounds)[0])
