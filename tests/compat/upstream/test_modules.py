"""The modules, losses and model helpers that only other people's code uses, against their formulas."""

import pytest
import torch
import torch.nn.functional as F
from fla.modules.token_shift.naive import naive_token_shift
from fla.ops.rwkv7.channel_mixing import channel_mixing_rwkv7
from fla.ops.rwkv7.fused_addcmul import fused_addcmul_rwkv7
from fla.ops.rwkv7.fused_k_update import fused_k_rwkv7
from fla.ops.rwkv7.gate_output_correction import gate_output_correction
from torch.testing import assert_close

from fla.layers.rwkv6 import DDLerpLinear, LerpLinear, LoRA
from fla.models.configuration_utils import get_attention_spec, parse_attention_config
from fla.models.utils import FLAGenerationMixin, FLAUnsupportedCacheGenerationMixin
from fla.modules import feature_map
from fla.modules.grpo import fused_grpo_loss, grpo_loss_torch, grpo_loss_with_old_logps
from fla.modules.l2norm import l2norm_bwd, l2norm_fwd


@pytest.mark.parametrize("form", ["fused", "inplace", "torch"])
def test_grpo_loss_and_its_gradient(form, device):
    logits, ids = torch.randn(2, 4, 11, device=device, requires_grad=True), torch.randint(11, (2, 6), device=device)
    ref_logp, advantages = -torch.rand(2, 3, device=device), torch.randn(2, device=device)
    mask = torch.tensor([[1, 1, 0], [1, 1, 1]], device=device)
    p = -F.cross_entropy(logits[:, :3].mT, ids[:, 3:], reduction="none")
    kl = ((ref_logp - p).exp() - (ref_logp - p) - 1) * mask
    wanted = (0.3 * kl - advantages[:, None] * (p - p.detach()).exp()) * mask
    ids[0, -1], ref_logp[0, -1] = -100, torch.inf  # a pad may hold anything
    function, more = (grpo_loss_torch, {}) if form == "torch" else (fused_grpo_loss, {"inplace": form == "inplace"})
    found = function(logits.clone(), ref_logp, ids, advantages, 0.3, mask, save_kl=True, **more)
    assert_close(found, (wanted, kl))
    assert_close(*(torch.autograd.grad(loss.square().sum(), logits) for loss in (found[0], wanted)))
    assert_close(function(logits[1:], ref_logp[1:], ids[1:], advantages[1:], 0.3), wanted[1:])


def test_grpo_loss_with_old_log_probabilities():
    (logps, ref, old), rewards, mask = -torch.rand(3, 3, 4), torch.randn(3), torch.rand(3, 4) < 0.7
    terms = []
    for row, column in mask.nonzero():
        advantage, gap = (rewards[row] - rewards.mean()) / rewards.std(), ref[row, column] - logps[row, column]
        ratio = (logps - old)[row, column].exp()
        terms.append(0.2 * (gap.exp() - gap - 1) - min(advantage * ratio, advantage * min(max(ratio, 0.8), 1.2)))
    assert_close(grpo_loss_with_old_logps(logps, ref, old, mask, 4, rewards), sum(terms) / len(terms))
    with pytest.raises(ValueError, match="`rewards` needs at least two"):
        grpo_loss_with_old_logps(logps[:1], ref[:1], old[:1], mask[:1], 4, rewards[:1])


def test_the_passes_of_l2norm(device):
    x, dy = torch.randn(2, 3, 8, device=device, requires_grad=True), torch.randn(2, 3, 8, device=device)
    factor = (x.square().sum(-1) + 0.1) ** -0.5
    y, rstd = l2norm_fwd(x, 0.1)
    assert_close((y, rstd), (x * factor[..., None], factor))
    assert_close(l2norm_bwd(y.mT.contiguous().mT, rstd, dy), torch.autograd.grad(x * factor[..., None], x, dy)[0])


def test_the_steps_of_rwkv7():
    (x, delta), mixes, before = torch.randn(2, 2, 3, 8), torch.randn(6, 1, 1, 8), torch.randn(2, 8)
    assert_close(fused_addcmul_rwkv7(x, delta, *mixes), tuple(x + delta * mixes))
    assert fused_addcmul_rwkv7(x, delta, *mixes[:5])[5] is None
    assert_close(fused_k_rwkv7(x, delta, mixes[0, 0, 0]), x + x * (delta - 1) * mixes[0])
    (r, k, v), r_k = torch.randn(3, 2, 3, 2, 4), torch.randn(2, 4)
    bonus = torch.einsum("bthk,bthk,hk,bthv->bthv", r, k, r_k, v).flatten(2)
    assert_close(gate_output_correction(x, r, k, r_k, v, delta), (x + bonus) * delta)
    key, value = torch.randn(8, 5) / 8, torch.randn(5, 8)
    mixed = torch.stack([torch.lerp(x[:, t], x[:, t - 1] if t else before, mixes[0, 0]) for t in range(3)], 1)
    assert_close(channel_mixing_rwkv7(x, before, mixes[0], key, value), ((mixed @ key).relu() ** 2 @ value, x[:, 2]))


def test_shifts_and_lerps():
    x, mu, cu_seqlens = torch.randn(1, 5, 8), torch.randn(8), torch.tensor([0, 2, 5])
    delta = x.roll(1, 1) * torch.tensor([0, 1, 0, 1, 1])[:, None] - x
    assert_close(naive_token_shift(x, cu_seqlens, output_cache=True), (delta, x[0, [1, 4]]))
    fixed, dependent, weight = LerpLinear(8, 4), DDLerpLinear(8, 4), torch.randn(4, 8)
    fixed.load_state_dict({"mu": mu, "linear.weight": weight})
    dependent.load_state_dict({"linear.weight": weight})
    for found in (fixed(x, cu_seqlens=cu_seqlens), fixed(x, delta), dependent(x, mu, None, cu_seqlens)):
        assert_close(found, (x + delta * mu) @ weight.T)
    assert type(LerpLinear(8, 4, 2).linear) is LoRA


def upper(x, y, offset=0):
    size = x.shape[-1]
    return torch.stack([x[..., i] * y[..., j] for i in range(size) for j in range(i + offset, size)], -1)


def test_feature_maps():
    x, y = torch.randn(2, 3, 4)
    assert_close(feature_map.flatten_diag_outer_product(x, y), upper(x, y))
    assert_close(feature_map.flatten_diag_outer_product_off1(x, y), (upper(x, y, 1), x * y))
    assert_close(feature_map.SigmoidFeatureMap()(x), 1 / (1 + (-x).exp()))
    assert_close(feature_map.SquaredReLUFeatureMap()(x), x * x * (x > 0))
    assert_close(feature_map.GELUFeatureMap()(x), F.gelu(x, approximate="tanh"))
    outer = feature_map.LearnableOuterProductFeatureMap(4, 3)
    assert_close(outer(x), upper(x @ outer.layer1.weight.T, x @ outer.layer2.weight.T))


@pytest.mark.parametrize(("degree", "rounds"), [(2, 1), (4, 1), (8, 2), (16, 3)])
def test_the_polynomial_sketch(degree, rounds):
    sketch, x = feature_map.LearnablePolySketchNonNegativeFeatureMap(4, 3, degree), torch.randn(5, 4).double()
    weights = {name: torch.randn_like(weight) for name, weight in sketch.double().state_dict().items()}
    sketch.load_state_dict(weights)
    y = F.layer_norm(x, [4], weights["gamma"], weights["beta"])
    for n in range(rounds):
        y = (y @ weights[f"sketches1.{n}.weight"].T) * (y @ weights[f"sketches2.{n}.weight"].T) / 2
    assert_close(sketch(x), upper(y, y))


def test_the_attn_field_of_a_config_of_ones_own():
    attn = parse_attention_config([{"layers": (1,), "num_heads": 2, "mine": 1}], num_hidden_layers=2)
    defaults = {"num_kv_heads": 2, "qkv_bias": False, "window_size": None, "rope_theta": 10000.0}
    assert get_attention_spec(attn, layer_idx=1) == {"layers": [1], "num_heads": 2, "mine": 1, **defaults}
    assert get_attention_spec(attn, layer_idx=0) is get_attention_spec(None, layer_idx=0) is None
    with pytest.raises(ValueError, match="layers"):
        parse_attention_config(attn, num_hidden_layers=1)


def test_an_unsupported_strategy_is_explained(monkeypatch):
    monkeypatch.setattr(FLAGenerationMixin, "generate", lambda self, name: getattr("a model", name))
    model = FLAUnsupportedCacheGenerationMixin()
    assert model.generate("upper")() == "A MODEL"
    with pytest.raises(AttributeError, match="strategy manipulates `past_key_values`"):
        model.generate("past_key_values")
    with pytest.raises(AttributeError, match="no attribute 'other'"):
        model.generate("other")
