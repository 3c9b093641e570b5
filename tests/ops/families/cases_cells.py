"""The two-gate Oja rule, the triadic delta rules and the sLSTM cell."""

import torch
import torch.nn.functional as F

from tests.ops.families.case import Case
from tests.ops.families.loops import outer, read, steps, zeros

SLICES = 3


def gated_oja_rule2(state, q, k, v, gv, b, c):
    matrix, outputs = state[0] if state else zeros(k, k.shape[3], v.shape[3]), []
    for q_t, k_t, v_t, gv_t, b_t, c_t in steps(q, k, v, gv, b, c):
        matrix = matrix @ torch.diag_embed(gv_t.exp())
        matrix = matrix + outer(c_t * k_t - read(matrix.mT, b_t * v_t), v_t)
        outputs.append(read(matrix, q_t) * q.shape[3] ** -0.5)
    return torch.stack(outputs, 1), [matrix]


def oja_tokens(d):
    v = F.normalize(d.normal(d.H, d.V).float(), dim=-1).to(d.dtype)
    gates = {"b": d.normal(d.H, d.V).sigmoid(), "c": d.normal(d.H, d.K).sigmoid()}
    return {"q": d.normal(d.H, d.K), "k": d.normal(d.H, d.K), "v": v, "gv": d.decay(d.V)} | gates


def triadic(state, q, k, v, k2, q2, beta, g=None, g2=None, gk=None):
    cube, outputs = state[0] if state else zeros(k, k2.shape[3], k.shape[3], v.shape[3]), []
    decays = g[..., None] if gk is None else g2[..., None] + gk[..., None, :]
    for q_t, k_t, v_t, k2_t, q2_t, decay, beta_t in steps(q, k, v, k2, q2, decays, beta):
        cube = decay.exp()[..., None] * cube
        error = v_t - torch.einsum("nhekv,nhe,nhk->nhv", cube, k2_t, k_t)
        cube = cube + torch.einsum("nh,nhe,nhk,nhv->nhekv", beta_t, k2_t, k_t, error)
        outputs.append(torch.einsum("nhekv,nhe,nhk->nhv", cube, q2_t, q_t) * q.shape[3] ** -0.5)
    return torch.stack(outputs, 1), [cube]


def triads(d, slices=SLICES):
    k2, q2 = (F.normalize(d.normal(d.H, slices).float(), dim=-1).to(d.dtype) for _ in range(2))
    return d.qkv() | {"k2": k2, "q2": q2, "beta": d.fraction()}


def cube(d, slices=SLICES):
    return [d.state(d.H, slices, d.K, d.V)]


def slstm(state, x, recurrent_weight):
    (h, c, n, m), outputs = state or [x.new_zeros(len(x), *x.shape[3:])] * 4, []
    for (x_t,) in steps(x):
        i, f, z, o = (x_t[:, gate] + read(recurrent_weight[:, gate], h) for gate in range(4))
        # Without the stabiliser m, which float64 does not need for one step.
        c, n = f.sigmoid() * m.exp() * c + i.exp() * z.tanh(), f.sigmoid() * m.exp() * n + i.exp()
        h, m = o.sigmoid() * c / n, torch.maximum(i, f.sigmoid().log() + m)
        c, n = c / m.exp(), n / m.exp()
        outputs.append(h)
    return torch.stack(outputs, 1), [h, c, n, m]


CASES = [
    Case(
        "gated_oja_rule2",
        ("chunk_gated_oja_rule2", "fused_recurrent_gated_oja_rule2"),
        oja_tokens,
        gated_oja_rule2,
        gates=("gv",),
    ),
    Case(
        "triadic_gdn",
        ("chunk_triadic_gdn", "fused_recurrent_triadic_gdn"),
        lambda d: triads(d) | {"g": d.decay(SLICES)},
        triadic,
        state=cube,
        gates=("g",),
    ),
    Case(
        "triadic_kda",
        ("naive_chunk_triadic_kda", "naive_recurrent_triadic_kda"),
        lambda d: triads(d) | {"gk": d.decay(d.K), "g2": d.decay(SLICES)},
        triadic,
        state=cube,
        gates=("gk", "g2"),
        lacks={"kernels": "it calls `kda` in float32"},
    ),
    Case(
        "slstm",
        ("fused_recurrent_slstm", "naive_recurrent_slstm"),
        lambda d: {"x": d.normal(4, d.H, d.K)},
        slstm,
        state=lambda d: [d.state(d.H, d.K), d.state(d.H, d.K), 1 + d.state(d.H, d.K).abs(), d.state(d.H, d.K)],
        shared=lambda d: {"recurrent_weight": torch.randn(d.H, 4, d.K, d.K) / d.K**0.5},
        kernel_sizes={"H": 1, "K": 24},
    ),
]
_STATE = "initial_state=None, output_final_state=False"
_OJA, _TRIADS = f"q, k, v, gv, b, c, scale=None, {_STATE}", "q, k, v, k2, q2"
_NORMS = "use_q_l2norm=False, use_k_l2norm=False, cu_seqlens=None"
SIGNATURES = {
    "chunk_gated_oja_rule2": f"{_OJA}, {_NORMS}, cu_seqlens_cpu=None",
    "fused_recurrent_gated_oja_rule2": f"{_OJA}, {_NORMS}",
    "naive_recurrent_gated_oja_rule2": _OJA,
    "chunk_triadic_gdn": (
        f"{_TRIADS}, g, beta, scale=None, {_STATE}, cu_seqlens=None, chunk_indices=None, disable_recompute=False"
    ),
    "fused_recurrent_triadic_gdn": f"{_TRIADS}, g, beta, scale=None, {_STATE}, cu_seqlens=None",
    "naive_chunk_triadic_gdn": f"{_TRIADS}, g, beta, chunk_size=64, scale=None, {_STATE}",
    "naive_recurrent_triadic_gdn": f"{_TRIADS}, g, beta, scale=None, {_STATE}",
    "naive_chunk_triadic_kda": f"{_TRIADS}, gk, g2, beta=None, scale=None, {_STATE}, cu_seqlens=None, chunk_size=64",
    "naive_recurrent_triadic_kda": f"{_TRIADS}, gk, g2, beta=None, scale=None, {_STATE}, cu_seqlens=None",
    "fused_recurrent_slstm": f"x, recurrent_weight, {_STATE}, cu_seqlens=None",
    "naive_recurrent_slstm": f"x, recurrent_weight, {_STATE}, cu_seqlens=None",
}
