"""Options of the Mamba, RWKV and Rodimus layers that no golden checkpoint has, against loops over the tokens."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fla import layers, models
from fla.layers.rwkv6 import LoRA
from fla.models.utils import Cache
from fla.utils import hardware
from tests.models.cases_ssm import CASES
from tests.support.compare import assert_near
from tests.support.tiny_models import in_pieces, uncached

CASE = {case.name: case for case in CASES}
LENGTH, WIDTH = 9, 16


def ssm_layer(kind, **options):
    layer = kind(**{"hidden_size": WIDTH, "layer_idx": 0} | options).double()
    for parameter in layer.parameters():
        parameter.data.normal_(0, 0.4)
    return layer, torch.randn(LENGTH, WIDTH, dtype=torch.float64)


def assert_layer_gives(layer, x, wanted, state=None, **keywords):
    """The output, the parameters' gradients and the recurrent state."""
    found, _, cache, *_ = layer(x[None], past_key_values=Cache(), use_cache=True, **keywords)
    torch.testing.assert_close(found[0], wanted)
    gradients = [torch.autograd.grad(y.square().sum(), list(layer.parameters())) for y in (found, wanted)]
    torch.testing.assert_close(*gradients)
    if state is not None:
        torch.testing.assert_close(cache[0]["recurrent_state"], state)
    return cache[0]


def convolve(conv, x):
    return F.conv1d(F.pad(x.T, (conv.kernel_size[0] - 1, 0)), conv.weight, conv.bias, groups=x.shape[1]).T


def rms(x, groups=1):
    parts = x.unflatten(-1, (groups, -1))
    return (parts / (parts.square().mean(-1, keepdim=True) + 1e-5).sqrt()).flatten(-2)


def test_mamba_with_another_activation():
    m, x = ssm_layer(layers.Mamba, state_size=3, intermediate_size=6, dt_rank=2, use_bias=True, hidden_act="sigmoid")
    u, z = m.in_proj(x).chunk(2, -1)
    u = convolve(m.conv1d, u).sigmoid()
    delta, B, C = m.x_proj(u).split([2, 3, 3], -1)
    step, s, y = F.softplus(m.dt_proj(delta))[..., None], 0, []
    for t in range(LENGTH):
        s = (-step[t] * m.A_log.exp()).exp() * s + step[t] * u[t, :, None] * B[t]
        y.append(s @ C[t] + m.D * u[t])
    assert assert_layer_gives(m, x, m.out_proj(torch.stack(y) * z.sigmoid()), s[None])["conv_state"].shape == (1, 6, 4)


@pytest.mark.parametrize("options", [{}, {"norm_before_gate": True, "D_has_hdim": True}, {"rmsnorm": False}], ids=str)
@pytest.mark.parametrize("levels", [0, 15])
def test_mamba2_with_groups(options, levels):
    kind = layers.LogLinearMamba2 if levels else layers.Mamba2
    m, x = ssm_layer(kind, num_heads=4, head_dim=8, state_size=6, n_groups=2, dt_limit=(0.3, 0.9), **options)
    z, w, delta, e = m.in_proj(x).split([32, 56, 4, 4 * levels], -1)
    u, B, C = F.silu(convolve(m.conv1d, w)).split([32, 12, 12], -1)
    u, B, C = u.view(-1, 4, 8), B.view(-1, 2, 6)[:, [0, 0, 1, 1]], C.view(-1, 2, 6)[:, [0, 0, 1, 1]]
    step = F.softplus(delta + m.dt_bias).clamp(0.3, 0.9)[..., None]
    g, y = -step * m.A_log.exp()[:, None], []
    for t in range(LENGTH):
        writes = [(g[s + 1 : t + 1].sum(0).exp() * step[s] * u[s])[..., None] * B[s][:, None] for s in range(t + 1)]
        if levels:
            scales = F.softplus(m.L * e[t].view(4, 15))
            writes = [write * scales[:, (s ^ t).bit_length(), None, None] for s, write in enumerate(writes)]
        y.append((sum(writes) * C[t][:, None]).sum(-1) + m.D.view(4, -1) * u[t])
    y, gate = torch.stack(y).flatten(1), F.silu(z)
    normed = rms(y, 2) * gate if m.norm_before_gate else rms(y * gate, 2)
    assert_layer_gives(
        m, x, m.out_proj(m.norm.weight * normed if m.rmsnorm else y * gate), None if levels else sum(writes)[None]
    )


@pytest.mark.parametrize("rank, fraction, normed", [(1, 0.5, True), (1, 1, False), (3, 0.5, False), (2, 1, True)])
def test_mamba3(rank, fraction, normed):
    options = {"rope_fraction": fraction, "is_outproj_norm": normed, "is_mimo": rank > 1, "mimo_rank": rank}
    m, x = ssm_layer(layers.Mamba3, state_size=12, head_dim=8, n_groups=2, A_floor=0.5, use_bias=True, **options)
    pairs = int(6 * fraction)
    first = torch.arange(pairs) * (1 if rank > 1 else 2)
    second = first + (6 if rank > 1 else 1)
    to_v, to_z, to_o = (m.mimo_x, m.mimo_z, m.mimo_o) if rank > 1 else (1, 1, 1)

    def turned(x, norm, bias):
        x = (rms(x.view(rank, 2, 12)) * norm.weight)[:, [0, 0, 1, 1]].transpose(0, 1) + bias
        z = torch.complex(x[..., first], x[..., second]) * (1j * angle[:, None]).exp()
        return x.index_copy(2, first, z.real).index_copy(2, second, z.imag)

    angle, S, U, y = 0, 0, 0, []
    for row in m.in_proj(x):
        z, u, B, C, delta, a, tau, phi = row.split([32, 32, 24 * rank, 24 * rank, 4, 4, 4, pairs])
        step, share = F.softplus(delta + m.dt_bias)[:, None, None], tau.sigmoid()[:, None, None]
        angle = angle + math.pi * step[:, 0] * phi.tanh()
        k, q, v = turned(B, m.B_norm, m.B_bias), turned(C, m.C_norm, m.C_bias), to_v * u.view(4, 1, 8)
        keep = (-step * F.softplus(a).clamp_min(0.5)[:, None, None]).exp()
        S, U = keep * (S + (1 - share) * step * U) + share * step * (k.mT @ v), k.mT @ v
        o = q @ S + m.D[:, None, None] * v
        o = rms(o) * m.norm.weight.view(4, 1, 8) if normed else o
        y.append((to_o * o * F.silu(to_z * z.view(4, 1, 8))).sum(1).flatten())
    state = tuple(part[None] for part in (angle % math.tau, S.mT, k.transpose(0, 1), u.view(4, 8)))
    assert_layer_gives(m, x, m.out_proj(torch.stack(y)), state)
    torch.testing.assert_close(m.allocate_inference_cache(1), tuple(map(torch.zeros_like, state)))


def test_rwkv7_with_wide_values():
    ranks = {f"{name}_low_rank_dim": 4 for name in ("decay", "gate", "a", "v")}
    m, x = ssm_layer(layers.RWKV7Attention, head_dim=8, value_dim=32, layer_idx=1, **ranks)
    v_first, shift = torch.randn(LENGTH, 32).double(), F.pad(x, (0, 0, 1, -1)) - x
    x_r, x_w, x_k, x_v, x_a, x_g = (x + shift * getattr(m, f"x_{letter}")[0] for letter in "rwkvag")
    r, k, v, rate = m.r_proj(x_r), m.k_proj(x_k), m.v_proj(x_v), m.a_lora(x_a).sigmoid()
    v, keep = v + (v_first - v) * m.v_lora(x_v).sigmoid(), (-math.exp(-0.5) * m.w_lora(x_w).sigmoid()).exp()
    columns = (r, keep, k * (1 + (rate - 1) * m.k_a), v, k * m.k_k, rate)
    S, y = torch.zeros(2, 8, 16).double(), []
    for r, keep, k, v, kk, rate in zip(*(t.view(LENGTH, 2, -1, 1) for t in columns), strict=True):
        kk = kk / kk.norm(dim=1, keepdim=True)
        S = keep * S - (kk * rate) @ (kk.mT @ S) + k @ v.mT
        o = F.layer_norm(r.mT @ S, [16], eps=8e-5).flatten() * m.g_norm.weight + m.g_norm.bias
        y.append(o + ((r * k * m.r_k[..., None]).sum(1, keepdim=True) * v).flatten())
    assert_layer_gives(m, x, m.o_proj(torch.stack(y) * m.g_lora(x_g)), v_first=v_first[None])
    with pytest.raises(TypeError, match="v_first"):
        m(x[None])


def test_rodimus_without_its_convolution():
    m, x = ssm_layer(
        layers.RodimusAttention, expand_ratio=6, use_short_conv=False, k_norm_eps=9.0, input_gate_low_rank=3
    )
    u = m.up_proj(x)
    rate, tau, k = F.softplus(m.g_gate_proj(u)), m.tau_gate_proj(u).sigmoid(), m.k_proj(u)
    k = rate**tau * k / k.norm(dim=1, keepdim=True).clamp_min(9)
    v, S, y = u * m.i_gate_proj[1](m.i_gate_proj[0](u)).sigmoid(), 0, []
    for t in range(LENGTH):
        S = (-rate[t] * tau[t]).exp() * S + v[t, :, None] * k[t]
        y.append(S @ m.q_proj(u[t]) / 6**0.5 + m.residual_weight * u[t])
    y = rms(torch.stack(y) * F.silu(m.gate_proj(x))) * m.activation_norm.weight
    assert_layer_gives(m, x, m.down_proj(y), S[None, None])


@torch.no_grad()
def test_the_layers_of_rodimus_plus_count_a_token_once():
    mixer, x = ssm_layer(layers.RodimusAttention, block_type="rodimus_plus", expand_ratio=6)
    attention, cache, found = (
        ssm_layer(layers.SlidingWindowSharedKeyAttention, num_heads=2, window_size=4)[0],
        Cache(),
        [],
    )
    for piece in x[None].split([5, 1, 3], 1):
        y, _, (same, states) = mixer(piece, past_key_values=cache, use_cache=True)
        found.append(attention(y, past_key_values=same, use_cache=True, rodimus_caches=states)[0])
    torch.testing.assert_close(torch.cat(found, 1), attention(mixer(x[None])[0])[0])
    assert cache.get_seq_length() == LENGTH and [t.shape for t in cache[0]["attn_state"]] == [(1, 4, 8), (1, 4, 16)]


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("outer", [False, True])
def test_rodimus_keeps_its_stream_wide_where_asked(inner, outer):
    case = CASE["rodimus"]
    model, ids = case.model(residual_in_fp32=inner, block_residual_in_fp32=outer), case.tokens(1)
    wanted = uncached(model, ids)
    output = model.bfloat16()(ids, output_hidden_states=True)
    assert output.hidden_states[1].dtype == (torch.float32 if outer else torch.bfloat16)
    assert_near(output.logits, wanted, case.half_tolerance)


@pytest.mark.parametrize("name", CASE)
def test_autocast_and_bfloat16(name):
    case = replace(CASE[name], length=8)
    model, ids = case.model(), case.tokens(2)
    wanted = uncached(model, ids)
    for autocast in (True, False):
        with torch.autocast("cpu", enabled=autocast):
            output = (model if autocast else model.bfloat16())(ids[:, :-1], use_cache=True)
            with torch.no_grad():
                last = model(ids[:, -1:], past_key_values=output.past_key_values).logits
        assert_near(torch.cat([output.logits, last], 1), wanted, case.half_tolerance)
        output.logits.sum().backward()


@pytest.mark.parametrize("name", ["mamba3-mimo", "rwkv6", "rwkv7"])
def test_no_gradient_crosses_documents(name):
    model, x = CASE[name].model(), torch.randn(1, 14, 64, requires_grad=True)
    model(inputs_embeds=x, cu_seqlens=torch.tensor([0, 5, 5, 11, 14])).logits[:, 5:11].sum().backward()
    assert x.grad[0].any(1).tolist() == [False] * 5 + [True] * 6 + [False] * 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mamba", "mamba2-groups", "mamba3-mimo", "rwkv6", "rwkv7", "rodimus-plain"])
def test_the_kernels_take_what_the_layers_pass(name, kernel_device, monkeypatch):
    case = replace(CASE[name], length=7)
    model, ids = case.model(num_hidden_layers=1), case.tokens(1)
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "KERNEL_DEVICES", set())
        wanted = uncached(model, ids)
    assert_near(in_pieces(model.to(kernel_device), ids.to(kernel_device), [6, 1]), wanted, 1e-4)


def fresh(name, **changes):
    """Built as trainers build it: on the meta device, and initialised afterwards."""
    config = CASE[name].config(**changes)
    with torch.device("meta"):
        model = getattr(models, type(config).__name__.replace("Config", "ForCausalLM"))(config)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(torch.nan)
    model.post_init()
    return model.requires_grad_(False)


def assert_uniform(x, bound):
    assert 0.9 * bound < x.abs().max() <= bound * 1.0001


def assert_orthogonal(weight, gain):
    assert_near(torch.linalg.svdvals(weight), torch.full([min(weight.shape)], gain), 1e-5)


def test_initial_values_of_the_mambas():
    m = fresh("samba", rescale_prenorm_residual=True, time_step_scale=3.0, time_step_min=0.05).backbone.layers[0].mixer
    assert_near(m.A_log.exp(), torch.arange(1.0, 17).expand(128, -1), 1e-6)
    for x, bound in (
        (m.dt_proj.weight, 1.5),
        (m.conv1d.weight, 0.5),
        (m.conv1d.bias, 0.5),
        (m.out_proj.weight, 1 / 16),
    ):
        assert_uniform(x, bound)
    assert 0.0499 < F.softplus(m.dt_proj.bias).min() < F.softplus(m.dt_proj.bias).max() < 0.1001
    assert m.A_log._no_weight_decay and m.D._no_weight_decay and (m.D == 1).all()
    assert (fresh("mamba", dt_init_scheme="constant").backbone.layers[0].mixer.dt_proj.weight == 0.5).all()

    m = fresh("mamba2", A_init_range=[2, 3], conv_init=0.7).backbone.layers[0].mixer
    assert 2 <= m.A_log.exp().min() < m.A_log.exp().max() <= 3
    assert_uniform(m.conv1d.weight, 0.7)
    block = fresh("log_linear_mamba2").backbone.layers[0]
    assert_near(block.mixer.A_log.exp(), torch.arange(1.0, 9), 1e-6)
    assert (block.mixer.L == 1).all() and block.mixer.L._no_weight_decay
    assert_uniform(block.mixer.out_proj.weight, (128 * 4) ** -0.5)
    assert_uniform(block.mlp.down_proj.weight, (256 * 4) ** -0.5)
    m = fresh("mamba3-mimo").backbone.layers[0].mixer
    assert [x.unique().item() for x in (m.B_bias, m.mimo_z, 3 * m.mimo_x, 3 * m.mimo_o)] == [1, 1, 1, 1]


def test_initial_values_of_rwkv7():
    model, c = fresh("rwkv7", num_hidden_layers=3, vocab_size=256), torch.arange(64.0)
    m, ffn, e, y = model.model.layers[1].attn, model.model.layers[1].ffn, c / 63 - 0.5, 2 * (c % 32) / 31 - 1
    wanted = [
        (m.x_g, 1 - (c / 64) ** (0.2 * 2 / 3)),
        (m.x_v, 1 - (c / 64) ** (0.7 * 2 / 3)),
        (m.x_a, 1 - (c / 64) ** (0.9 * 2 / 3)),
        (ffn.x_k, 1 - (c / 64) ** ((2 / 3) ** 4)),
        (m.k_k, 0.71 - 0.1 * e),
        (m.k_a, 1.02 + 0 * c),
        (m.r_k, -0.04 + 0 * c),
        (m.g_norm.weight, (2 / 3) ** 0.7 + 0 * c),
        (m.w_lora.lora[2].bias, -5.5 + 6 * (c / 63) ** (1 + 0.5**0.3) + 2.5 * y * y.abs()),
        (m.a_lora.lora[2].bias, -0.19 + 0.3 * y * y.abs() + 0.4 * e),
        (m.v_lora.lora[2].bias, 0.73 - 0.4 * e),
    ]
    for found, values in wanted:
        torch.testing.assert_close(found.flatten(), values)
    for module, gain in (
        (m.r_proj, 1.0),
        (m.k_proj, 0.1),
        (ffn.key, 1.0),
        (m.g_lora.lora[2], 0.1),
        (model.lm_head, 1.0),
    ):
        assert_orthogonal(module.weight, gain)
    assert not any(module.weight.any() for module in (m.o_proj, ffn.value, m.w_lora.lora[0]))
    assert_uniform(model.model.embeddings.weight, 1e-4)
    assert all(x.isfinite().all() for x in fresh("rwkv7", num_hidden_layers=1).parameters())
    assert layers.RWKV7Attention(hidden_size=576, head_dim=96, layer_idx=1).w_lora.low_rank_dim == 96


def test_initial_values_of_rwkv6_and_rodimus():
    first, second = fresh("rwkv6", attn={"layers": [1], "num_heads": 2}).model.layers
    assert_uniform(first.attn.v_proj.linear.weight, 2**-2.5 * (6 / 128) ** 0.5)
    assert_uniform(second.attn.o_proj.weight, 1 / 16)
    assert not any(x.any() for x in (first.attn.bonus, first.attn.x_bias, first.ffn.key.mu))
    assert_orthogonal(LoRA(8, 4, 16).lora[2].weight, 0.2)
    m = fresh("rodimus").model.layers[0].mixer
    assert_uniform(m.g_gate_proj.weight, 2**-2.5 * (6 / 160) ** 0.5)
    assert 1 / 16 <= m.tau_gate_proj.bias.sigmoid().min() < m.tau_gate_proj.bias.sigmoid().max() <= 0.9
    assert F.softplus(m.g_gate_proj.bias).max() < 0.1001 and (m.residual_weight == 1).all()


def test_samba_cuts_only_its_default_attention_and_keeps_its_bias():
    saved = models.SambaConfig().attn
    assert models.SambaConfig(num_hidden_layers=4).attn["layers"] == [1, 3]
    assert models.SambaConfig(num_hidden_layers=4, attn=saved).attn["layers"] == [1, 3]
    with pytest.raises(ValueError, match="layers"):
        models.SambaConfig(num_hidden_layers=4, attn=saved | {"window_size": 8})
    with pytest.warns(UserWarning, match="use_conv_bias"):
        assert CASE["samba"].model(use_conv_bias=False).backbone.layers[0].mixer.conv1d.bias is not None


@pytest.mark.parametrize(
    "name, field, value",
    [
        ("mamba", "dt_rank", "full"),
        ("mamba", "hidden_act", "tanh"),
        ("mamba", "dt_max", 0.0),
        ("mamba2", "dt_min", 0.0),
        ("mamba2", "head_dim", 48),
        ("mamba2", "n_groups", 3),
        ("mamba2", "dt_limit", None),
        ("mamba2", "A_init_range", [1]),
        ("mamba3", "rope_fraction", 0.25),
        ("log_linear_mamba2", "residual_in_fp32", True),
        ("rwkv6", "num_heads", 3),
        ("rwkv7", "value_dim", [64, 128]),
        ("rwkv7", "value_dim", 96),
        ("rodimus", "ska_attn", None),
        ("rodimus", "ska_attn", {"window_size": 4}),
        ("rodimus", "block_type", "plus"),
    ],
)
def test_a_bad_field_is_named(name, field, value):
    with pytest.raises(ValueError, match=field):
        CASE[name].model(**{field: value})
