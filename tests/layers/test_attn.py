from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fla.layers import Attention
from fla.models.utils import Cache
from fla.modules.rotary import RotaryEmbedding, rotary_embedding
from tests.support.compare import assert_near
from tests.support.tolerances import EXACT

ANYWHERE = [("cpu", torch.float32, EXACT), pytest.param("cuda", torch.bfloat16, 1e-2, marks=pytest.mark.gpu)]


def rotated(x, positions, base=10000.0):
    half = x.shape[-1] // 2
    angle = positions[:, None, None] * base ** (-torch.arange(half, device=x.device).double() / half)
    turned = torch.complex(x[..., :half].double(), x[..., half:].double()) * torch.exp(1j * angle)
    return torch.cat([turned.real, turned.imag], -1)


def reference(layer, x):
    """One sequence [T, D], in float64 with all scores written out."""

    def project(module, y):
        return F.linear(y.double(), module.weight.double(), None if module.bias is None else module.bias.double())

    q, k, v = (project(p, x).unflatten(1, (-1, layer.head_dim)) for p in (layer.q_proj, layer.k_proj, layer.v_proj))
    if layer.qk_norm:
        q, k = (F.rms_norm(y, y.shape[2:], n.weight.double(), 1e-5) for y, n in ((q, layer.q_norm), (k, layer.k_norm)))
    t, group = torch.arange(len(x), device=x.device), layer.num_heads // layer.num_kv_heads
    width = layer.rotary.dim
    q, k = (torch.cat([rotated(y[..., :width], t, layer.rotary.base), y[..., width:]], -1) for y in (q, k))
    scores = torch.einsum("thd,shd->hts", q, k.repeat_interleave(group, 1)) / layer.head_dim**0.5
    age = t[:, None] - t
    weights = scores.masked_fill((age < 0) | (age >= (layer.window_size or len(x))), -torch.inf).softmax(-1)
    return project(layer.o_proj, torch.einsum("hts,shd->thd", weights, v.repeat_interleave(group, 1)).flatten(1))


@pytest.mark.parametrize("where, dtype, tolerance", ANYWHERE)
@pytest.mark.parametrize("window", [None, 1, 7, 100])
@pytest.mark.parametrize("lengths", [[230], [1, 0, 130, 3, 4, 92]], ids=["dense", "packed"])
def test_output_and_gradient_follow_the_definition(lengths, window, where, dtype, tolerance):
    layer = Attention(64, 4, 2, True, qk_norm=where == "cpu", window_size=window, rope_theta=500).to(where, dtype)
    x = torch.randn(1, 230, 64).to(where, dtype).requires_grad_()
    bounds = torch.tensor([0, *lengths], device=where).cumsum(0) if len(lengths) > 1 else None
    output = layer(x, cu_seqlens=bounds)[0][0]
    expected = torch.cat([reference(layer, piece) for piece in x[0].split(lengths) if len(piece)])
    assert_near(output, expected, tolerance)
    assert_near(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (output, expected)), 2 * tolerance)


@pytest.mark.parametrize("where, dtype, tolerance", ANYWHERE)
@pytest.mark.parametrize("window", [None, 4, 40])
@pytest.mark.parametrize("real", [1.0, 0.7], ids=["dense", "padded"])
def test_any_split_over_a_cache_equals_one_pass(real, window, where, dtype, tolerance):
    """With a window, the early queries of a call need keys that the same call pushes out."""
    layer, cache = Attention(64, 4, 2, window_size=window, layer_idx=0).to(where, dtype), Cache()
    x, mask = torch.randn(2, 640, 64).to(where, dtype), torch.rand(2, 640, device=where) < real
    cuts = [0, 3, 6, 11, 12, 12, 13, 14, 60, 639, 640]
    with torch.no_grad():
        parts = [layer(x[:, a:b], mask[:, :b], cache)[0] for a, b in pairwise(cuts)]
    output = torch.cat(parts, 1)
    assert not output[~mask].any() and cache[0]["attn_state"][0].shape == (2, window or 640, 32)
    for row, keep in enumerate(mask):
        assert_near(output[row, keep], reference(layer, x[row, keep]), tolerance)


def test_partial_rotation_and_an_output_bias():
    layer, x = Attention(64, 4, rotary_dim=8, o_bias=True), torch.randn(1, 20, 64)
    assert layer.o_proj.bias.shape == (64,) and layer.rotary.dim == 8
    assert_near(layer(x)[0][0], reference(layer, x[0]), EXACT)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for x in result if isinstance(result, tuple | list) else [result]:
            self.size = max(self.size, x.numel() if isinstance(x, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("window, bounds", [(64, None), (None, [0, 5, 3000, 3001, 4096]), (200, [0, 9, 4096])])
def test_no_tensor_grows_with_the_square_of_the_length(window, bounds):
    layer, x = Attention(16, 2, 1, window_size=window), torch.randn(1, 4096, 16)
    with LargestTensor() as largest:
        layer(x, cu_seqlens=bounds and torch.tensor(bounds))[0].sum().backward()
    assert largest.size <= 4 * x.numel()


def test_rotary_offsets_packing_and_partial_heads():
    q, k, offsets = torch.randn(1, 7, 2, 12), torch.randn(1, 7, 1, 12), torch.tensor([5, -1])
    positions = torch.tensor([5, 6, 7, -1, 0, 1, 2])
    for x, y in zip((q, k), RotaryEmbedding(8)(q, k, offsets, torch.tensor([0, 3, 7])), strict=True):
        expected = torch.cat([rotated(x[..., :8], positions), x[..., 8:]], -1) * (positions >= 0)[:, None, None]
        assert_near(y, expected, EXACT)


def test_rotary_interleaved_and_from_tables():
    x, t = torch.randn(2, 5, 2, 8), torch.arange(9)
    expected = rotated(x, t[3:8])
    pairs = torch.arange(8).view(2, 4).T.flatten()
    assert_near(RotaryEmbedding(8, interleaved=True)(x[..., pairs], x, 3)[0], expected[..., pairs], EXACT)
    angle = t[:, None] * 10000 ** (-torch.arange(4) / 4)
    assert_near(rotary_embedding(x, angle.cos(), angle.sin(), seqlen_offsets=3), expected, EXACT)


def test_xpos_scores_depend_only_on_distance_across_calls():
    rotary, x = RotaryEmbedding(8, scale_base=64), torch.randn(1, 1, 1, 8)
    early_key, late_query = rotary(x, x, 2, max_seqlen=8)[1], rotary(x, x, 42, max_seqlen=100)[0]
    decay = ((torch.arange(0, 8, 2) + 3.2) / 11.2).repeat(2) ** (40 / 64)
    assert_near((late_query * early_key).sum(), (rotated(x, torch.tensor([40])) * x * decay).sum(), EXACT)
