"""The families on the elementwise scan, and the delta rules that erase along a probe."""

import torch
import torch.nn.functional as F

from tests.ops.families.case import Case
from tests.ops.families.loops import outer, read, steps, zeros

STATES = 12


def hgrn(state, x, g):
    h, outputs = state[0] if state else 0, []
    for x_t, g_t in steps(x, g):
        h = g_t.exp() * h + x_t
        outputs.append(h)
    return torch.stack(outputs, 1), [h]


def mamba(state, u, delta, A, B, C, D=0):
    s, outputs = state[0] if state else u.new_zeros(()), []
    for u_t, delta_t, b_t, c_t in steps(u, delta, B, C):
        s = (delta_t[..., None] * A).exp() * s + outer(delta_t * u_t, b_t)
        outputs.append(read(s.mT, c_t) + D * u_t)
    return torch.stack(outputs, 1), [s]


def mamba_tokens(d):
    sizes = (-d.decay(d.K).flatten(2)).to(d.dtype)
    return {"u": d.normal(d.H * d.K), "delta": sizes, "B": d.normal(STATES), "C": d.normal(STATES)}


def no_history(k, cu_seqlens=None, **_):
    rows = len(k) if cu_seqlens is None else len(cu_seqlens) - 1
    return k.new_tensor([0, 0, -torch.inf]).view(3, 1, 1).repeat(rows, 1, 1, k.shape[2])


def rwkv4(state, w, u, k, v):
    """The sums themselves, unscaled, which float64 holds for keys up to 700."""
    p, q, m = (state[0] if state else no_history(k))[:, :, 0].unbind(1)
    p, q, outputs = p * m.exp(), q * m.exp(), []
    for k_t, v_t in steps(k, v):
        outputs.append((p + (u + k_t).exp() * v_t) / (q + (u + k_t).exp()))
        p, q = (-w.exp()).exp() * p + k_t.exp() * v_t, (-w.exp()).exp() * q + k_t.exp()
        m = torch.maximum(m - w.exp(), k_t)
    return torch.stack(outputs, 1), [torch.stack([p * (-m).exp(), q * (-m).exp(), m], 1)[:, :, None]]


def rwkv4_state(d):
    p, q, m = d.state(3, 1, d.H * d.K).unbind(1)
    return [torch.stack([p, 1 + q.abs(), m], 1)]


def call_rwkv4(function, arguments, state):
    o, final = function(**arguments, state=state[0] if state else no_history(**arguments))
    return o, [final]


def atk(state, k, beta, log_g, log_atk_scale, x=1.5, eps=1e-6):
    moments, outputs = state[0] if state else 0, []
    for k_t, beta_t, g_t in steps(k, beta[..., None], log_g[..., None]):
        moments = g_t.exp() * moments + beta_t * k_t * k_t
        rho = (moments + eps).log() - log_atk_scale[:, None]
        outputs.append(x ** (-rho / (1 + rho.abs())) * k_t)
    return torch.stack(outputs, 1), [moments]


def call_atk(function, arguments, state):
    o, final = function(**arguments, initial_A_state=state[0] if state else None)
    return o, [final]


def unit(x):
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def widened(v, *tensors):
    return (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in tensors)


def delta(state, q, key, probe, target, g):
    """The probe reads the state before the decay."""
    matrix, outputs = state[0] if state else zeros(target, q.shape[3], target.shape[3]), []
    for q_t, key_t, probe_t, target_t, g_t in steps(q, key, probe, target, g):
        matrix = g_t.exp()[..., None] * matrix + outer(key_t, target_t - read(matrix, probe_t))
        outputs.append(read(matrix, q_t) * q.shape[3] ** -0.5)
    return torch.stack(outputs, 1), [matrix]


def comba(state, q, k, v, g, beta, p=None, use_qk_l2norm_in_kernel=False):
    vectors = (q, k, k if p is None else p)
    q, k, p = widened(v, *(map(unit, vectors) if use_qk_l2norm_in_kernel else vectors))
    return delta(state, q, k, beta[..., None] * p, beta[..., None] * v, g[..., None])


def gdn2(state, q, k, v, g, b, w, use_qk_l2norm_in_kernel=False):
    q, k = widened(v, *(map(unit, (q, k)) if use_qk_l2norm_in_kernel else (q, k)))
    return delta(state, q, k, g.exp() * b * k, w * v, g)


def gdn2_tokens(d):
    return d.qkv() | {"g": d.decay(d.K), "b": d.normal(d.H, d.K).sigmoid(), "w": d.normal(d.H, d.V).sigmoid()}


def precond(state, q, k, v, g, beta, g_atk, beta_atk, normalize=unit, **options):
    q, k = widened(g_atk, normalize(q), normalize(k))
    key, moments = atk(state[1:], k, beta_atk, g_atk, **options)
    g, beta, (q, k, key) = g if g.dim() == 4 else g[..., None], beta[..., None], widened(v, q, k, key)
    o, matrix = delta(state[:1], q, key, g.exp() * beta * k, beta * v, g)
    return o, [*matrix, *moments]


def call_precond(function, arguments, state):
    matrix, moments = state or (None, None)
    o, *final = function(**arguments, initial_state=matrix, initial_A_state=moments, output_final_state=True)
    return o, final


def one_key_head(d, *names):
    return {name: d.normal(1, d.K) / d.K**0.5 for name in names}


def atk_options(heads):
    return {"log_atk_scale": torch.linspace(-1, 0.5, heads), "x": 1.7, "eps": 1e-3}


def precond_case(family, forms, by_channel, normalize=unit):
    """With two value heads for one key head."""

    def heads(d):
        return d.H if by_channel else 1

    def tokens(d):
        gates = {"g": d.decay(d.K) if by_channel else d.decay(), "beta": d.fraction()}
        gates |= {"g_atk": d.decay()[..., : heads(d)], "beta_atk": d.fraction()[..., : heads(d)]}
        return one_key_head(d, "q", "k") | {"v": d.normal(d.H, d.V)} | gates

    return Case(
        family,
        tuple(f"{form}_{family}" for form in forms),
        tokens,
        lambda state, **arguments: precond(state, normalize=normalize, **arguments),
        state=lambda d: [*d.matrix(), d.state(heads(d), d.K).abs()],
        shared=lambda d: atk_options(heads(d)),
        call=call_precond,
        gates=("g", "g_atk"),
    )


def comba_tokens(d):
    return d.qkv() | {"p": d.unit(), "g": d.decay(), "beta": d.fraction()}


NORMALIZED = {"shared": lambda d: {"use_qk_l2norm_in_kernel": True}, "gates": ("g",)}
CASES = [
    Case(
        "hgrn",
        ("chunk_hgrn", "fused_recurrent_hgrn"),
        lambda d: {"x": d.normal(d.H * d.K), "g": d.decay(d.K).flatten(2)},
        hgrn,
        state=lambda d: [d.state(d.H * d.K)],
        gates=("g",),
        kernel_sizes={"K": 10},
    ),
    Case(
        "mamba",
        ("mamba_scan",),
        mamba_tokens,
        mamba,
        state=lambda d: [d.state(d.H * d.K, STATES)],
        shared=lambda d: {"A": -8 * torch.rand(d.H * d.K, STATES), "D": torch.randn(d.H * d.K)},
        kernel_sizes={"K": 10},
    ),
    Case(
        "rwkv4",
        ("fused_recurrent_rwkv4",),
        lambda d: {"k": 2 * d.normal(d.H * d.K), "v": d.normal(d.H * d.K)},
        rwkv4,
        state=rwkv4_state,
        shared=lambda d: {"w": torch.linspace(-5, 1, d.H * d.K), "u": torch.randn(d.H * d.K)},
        call=call_rwkv4,
        kernel_sizes={"K": 10},
    ),
    Case(
        "atk",
        ("chunk_atk_fwd",),
        lambda d: {"k": d.unit(), "beta": d.fraction(), "log_g": d.decay()},
        atk,
        state=lambda d: [d.state(d.H, d.K).abs()],
        shared=lambda d: atk_options(d.H),
        call=call_atk,
        gates=("log_g",),
    ),
    Case(
        "comba",
        ("chunk_comba", "fused_recurrent_comba"),
        lambda d: comba_tokens(d) | one_key_head(d, "q", "k", "p"),
        comba,
        **NORMALIZED,
    ),
    Case(
        "gdn2",
        ("chunk_gdn2", "fused_recurrent_gdn2"),
        lambda d: gdn2_tokens(d) | one_key_head(d, "q", "k"),
        gdn2,
        **NORMALIZED,
    ),
    precond_case("precond_gated_delta_rule", ("chunk", "fused_recurrent"), False),
    precond_case("precond_kda", ("chunk", "fused_recurrent"), True),
]
# These take fewer keywords and normalise in other ways, so they are tested apart from the table.
NAIVE = [
    Case("comba", ("naive_chunk_comba", "naive_recurrent_comba"), comba_tokens, comba),
    Case("gdn2", ("naive_chunk_gdn2", "naive_recurrent_gdn2"), gdn2_tokens, gdn2),
    precond_case("precond_gated_delta_rule", ("naive_recurrent",), False, lambda x: F.normalize(x, dim=-1)),
    precond_case("precond_kda", ("naive_recurrent",), True, lambda x: x),
]
SIGNATURES = {
    "chunk_atk_bwd": "k, g_raw, beta, dk_precond, ac, a, sa, chunk_size=64, initial_A_state=None, cu_seqlens=None, "
    "x=1.5, eps=1e-06, log_atk_scale=None, dat=None",
    "chunk_atk_fwd": "k, beta, log_g=None, chunk_size=64, initial_A_state=None, output_final_state=True, "
    "cu_seqlens=None, x=1.5, eps=1e-06, log_atk_scale=None",
    "recompute_atk_fwd": "k, beta, log_g, chunk_size=64, initial_A_state=None, cu_seqlens=None, x=1.5, eps=1e-06, "
    "log_atk_scale=None",
    "chunk_comba": "q, k, v, p, g, beta=None, scale=None, initial_state=None, output_final_state=False, "
    "use_qk_l2norm_in_kernel=False, cu_seqlens=None, cu_seqlens_cpu=None",
    "fused_recurrent_comba": "q, k, p, v, g, beta=None, scale=None, initial_state=None, output_final_state=False, "
    "use_qk_l2norm_in_kernel=False, cu_seqlens=None",
    "naive_chunk_comba": "q, k, v, p, g, beta, chunk_size=64, scale=None, initial_state=None, output_final_state=False",
    "naive_recurrent_comba": "q, k, v, p, beta, g, scale=None, initial_state=None, output_final_state=False",
    "chunk_gdn2": "q, k, v, g, b, w, scale=None, initial_state=None, output_final_state=False, "
    "use_qk_l2norm_in_kernel=False, use_gate_in_kernel=False, cu_seqlens=None, cu_seqlens_cpu=None, safe_gate=False, "
    "lower_bound=None, disable_recompute=False, return_intermediate_states=False, state_v_first=False, cp_context=None",
    "fused_recurrent_gdn2": "q, k, v, g, b, w, A_log=None, dt_bias=None, scale=None, initial_state=None, "
    "output_final_state=False, use_qk_l2norm_in_kernel=False, use_gate_in_kernel=False, lower_bound=None, "
    "state_v_first=False, cu_seqlens=None",
    "naive_chunk_gdn2": "q, k, v, g, b, w, scale=None, initial_state=None, output_final_state=False, chunk_size=64",
    "naive_recurrent_gdn2": "q, k, v, g, b, w, scale=None, initial_state=None, output_final_state=False",
    "chunk_hgrn": "x, g, initial_state=None, output_final_state=False",
    "fused_recurrent_hgrn": "x, g, initial_state=None, output_final_state=False, cu_seqlens=None",
    "chunk_precond_gated_delta_rule": "q, k, v, g_atk, g, beta_atk, beta, scale=None, initial_state=None, "
    "initial_A_state=None, output_final_state=False, use_qk_l2norm_in_kernel=True, cu_seqlens=None, "
    "cu_seqlens_cpu=None, cp_context=None, transpose_state_layout=False, x=1.5, eps=1e-06, log_atk_scale=None",
    "fused_recurrent_precond_gated_delta_rule": "q, k, v, g=None, gk=None, gv=None, beta=None, g_atk=None, "
    "beta_atk=None, scale=None, initial_state=None, initial_A_state=None, output_final_state=False, "
    "use_qk_l2norm_in_kernel=True, cu_seqlens=None, transpose_state_layout=False, x=1.5, eps=1e-06, log_atk_scale=None",
    "naive_recurrent_precond_gated_delta_rule": "q, k, v, g_atk, g, beta_atk, beta, scale=None, initial_state=None, "
    "initial_A_state=None, output_final_state=False, x=1.5, eps=1e-06, log_atk_scale=None, cu_seqlens=None",
    "chunk_precond_kda": "q, k, v, g, g_atk, beta_atk, beta, scale=None, initial_state=None, initial_A_state=None, "
    "output_final_state=False, use_gate_in_kernel=False, safe_gate=False, lower_bound=None, cu_seqlens=None, "
    "cu_seqlens_cpu=None, chunk_indices=None, cp_context=None, transpose_state_layout=False, x=1.5, eps=1e-06, "
    "log_atk_scale=None, solve_tril_precision=None, disable_recompute=False, return_intermediate_states=False",
    "fused_recurrent_precond_kda": "q, k, v, g, g_atk, beta_atk, beta, A_log=None, dt_bias=None, scale=None, "
    "initial_state=None, initial_A_state=None, output_final_state=False, use_qk_l2norm_in_kernel=True, "
    "use_gate_in_kernel=False, lower_bound=None, cu_seqlens=None, transpose_state_layout=False, x=1.5, eps=1e-06, "
    "log_atk_scale=None",
    "naive_recurrent_precond_kda": "q, k, v, g, g_atk, beta_atk, beta, scale=None, initial_state=None, "
    "initial_A_state=None, output_final_state=False, x=1.5, eps=1e-06, log_atk_scale=None",
    "fused_recurrent_rwkv4": "w, u, k, v, state",
}
