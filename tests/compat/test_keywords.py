"""Arguments that callers of flash-linear-attention pass by name or by position."""

import torch

from fla.models.utils import Cache, FLALayer
from fla.modules.activations import powglu
from fla.modules.rotary import rotary_embedding
from fla.ops.kda import fused_kda_gate


def test_rotary_in_place():
    x, angles = torch.randn(1, 5, 2, 8, requires_grad=True), torch.randn(9, 4)
    tables = angles.cos(), angles.sin()
    wanted, copy = rotary_embedding(x, *tables, interleaved=True, seqlen_offsets=3), x.clone()
    assert rotary_embedding(copy, *tables, True, True, 3) is copy
    torch.testing.assert_close(copy, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (copy, wanted)))


def test_power_and_a_gate_without_rates():
    x = torch.ones(1, 2)
    torch.testing.assert_close(powglu(4 * x, x, power=6.0), 16 * (4 * x).sigmoid())
    torch.testing.assert_close(fused_kda_gate(0 * x, lower_bound=-4.0), -2 * x)


def test_cache_keywords(monkeypatch):
    cache, moved = Cache(), []
    for index, window in enumerate((8, None)):
        cache.update(attn_state=(torch.zeros(1, 5, 2),), layer_idx=index, cache_kwargs={"window_size": window})
    cache.crop(max_length=3)
    assert cache.get_seq_length(1) == 3
    monkeypatch.setattr(FLALayer, "offload", lambda layer: moved.append(layer.window))
    cache.offload(only_non_sliding=True)
    cache.offload(0, True)
    cache.offload(0)
    assert moved == [None, 8]
