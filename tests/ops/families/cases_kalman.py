"""The families whose writes or reads come from a Kalman filter or a regression."""

import torch

from tests.ops.families.case import Case
from tests.ops.families.loops import outer, read, recur, steps, zeros


def iso_kdn(state, q, k, v, g, omega, r, info_scale=None, by_key_length=False):
    c, betas = state[1] if state else zeros(v) + 1, []
    for k_t, g_t, omega_t, r_t in steps(k, g, omega, r):
        square = k_t.square().sum(-1) if by_key_length else 1
        z = (2 * g_t).exp().mean(-1) / c + omega_t
        betas.append(z / (r_t + z * square))
        c = 1 / z + (info_scale or k.shape[3]) / k.shape[3] * square / r_t
    o, (matrix,) = recur(state[:1], q, k, v, g, torch.stack(betas, 1))
    return o, [matrix, c]


def iterate(system, target, ridge, norm, count):
    rate, rho, weight = 2 / (2 * ridge + norm), norm / (2 * ridge + norm), 2
    before, x = 0, rate * target
    for _ in range(count):
        weight = 1 / (1 - rho**2 * weight / 4)
        before, x = x, before + weight * (x - rate * (read(system.mT, x) - target) - before)
    return x


def iterate_implicitly(system, target, ridge, norm, count):
    """The iteration's result, with the gradient of a true solution. The iteration is linear in its target."""
    fixed = system.detach(), ridge.detach(), norm.detach()
    x = iterate(fixed[0], target.detach(), *fixed[1:], count)
    residual = target - read(system.mT, x)
    return x + iterate(fixed[0], residual - residual.detach(), *fixed[1:], count)


def gka(state, q, k, v, g=None, gk=None, alpha=None, ridge_ratio=0.02, num_iter=30, solve=iterate_implicitly):
    matrix, solutions = state[0] if state else zeros(k, k.shape[3], k.shape[3]), []
    for t, (q_t, k_t) in enumerate(steps(q, k)):
        matrix = (1 if gk is None else gk[:, t, :, None, None].exp()) * matrix + outer(k_t, k_t)
        norm = torch.linalg.matrix_norm(matrix)[..., None]
        system = matrix + ridge_ratio * norm[..., None] * torch.eye(k.shape[3], device=k.device)
        solutions.append(solve(system, q_t, ridge_ratio * norm, norm, num_iter))
    x = torch.stack(solutions, 1)
    o, values = recur(state[1:], x if alpha is None else q + alpha[..., None] * (x - q), k, v, g)
    return o, [matrix, *values]


def gka_state(d):
    root = d.state(d.H, d.K, d.K)
    return [root @ root.mT / d.K, *d.matrix()]


CASES = [
    Case(
        "iso_kdn",
        ("chunk_iso_kdn", "fused_recurrent_iso_kdn"),
        lambda d: d.qkv() | {"g": d.decay(d.K), "omega": 0.01 + d.fraction(), "r": 0.05 + d.fraction()},
        iso_kdn,
        state=lambda d: [*d.matrix(), 0.1 + d.state(d.H).abs()],
        shared=lambda d: {"info_scale": d.K / 2},
        gates=("g",),
    ),
    Case(
        "gka",
        ("chunk_gka", "fused_recurrent_gka"),
        lambda d: d.qkv() | {"g": d.decay(), "gk": d.decay(), "alpha": d.fraction()},
        gka,
        state=gka_state,
        shared=lambda d: {"ridge_ratio": 0.5, "num_iter": 2},  # test_gka.py has the defaults
        gates=("g", "gk"),
    ),
]
_GAIN = "initial_state=None, output_final_state=False, info_scale=None"
_ISO = (
    f"q, k, v, g, omega, r, scale=None, {_GAIN}, use_qk_l2norm_in_kernel=False, use_gate_in_kernel=False, A_log=None, "
    "dt_bias=None, state_v_first=False, cu_seqlens=None, cu_seqlens_cpu=None"
)
_GKA, _STATE = (
    "q, k, v, g=None, gk=None, alpha=None, scale=None, ridge_ratio=0.02",
    "initial_state=None, output_final_state=False",
)
SIGNATURES = {
    "chunk_iso_kdn": _ISO,
    "fused_recurrent_iso_kdn": _ISO,
    "iso_kdn_gain": f"g, omega, r, {_GAIN}, cu_seqlens=None, cu_seqlens_cpu=None",
    "naive_iso_kdn_gain": f"k, g, omega, r, {_GAIN}",
    "naive_recurrent_iso_kdn": f"q, k, v, g, omega, r, scale=None, {_GAIN}",
    "chunk_gka": f"{_GKA}, num_iter=30, {_STATE}, cu_seqlens=None, cu_seqlens_cpu=None",
    "fused_recurrent_gka": f"{_GKA}, num_iter=30, {_STATE}, cu_seqlens=None",
    "naive_recurrent_gka": f"{_GKA}, {_STATE}",
    "naive_recurrent_gka_chebyshev": f"{_GKA}, num_iter=30, {_STATE}",
}
