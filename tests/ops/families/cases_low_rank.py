"""The families with a transition that is diagonal plus low rank."""

import torch

from tests.ops.families.case import Case
from tests.ops.families.loops import outer, read, steps, zeros


def dplr(state, q, k, v, a, b, gk=None, scale=None):
    matrix, outputs = state[0] if state else zeros(v, k.shape[3], v.shape[3]), []
    for q_t, k_t, v_t, a_t, b_t, g_t in steps(q, k, v, a, b, torch.zeros_like(k) if gk is None else gk):
        matrix = g_t.exp()[..., None] * matrix + outer(b_t, read(matrix, a_t)) + outer(k_t, v_t)
        outputs.append(read(matrix, q_t) * (scale or q.shape[3] ** -0.5))
    return torch.stack(outputs, 1), [matrix]


def erasing(d):
    a = d.unit()
    return {"k": d.unit(), "v": d.normal(d.H, d.V), "a": -a, "b": a * torch.rand_like(a)}


CASES = [
    Case(
        "generalized_delta_rule",
        ("chunk_dplr_delta_rule", "fused_recurrent_dplr_delta_rule"),
        lambda d: erasing(d) | {"q": d.unit(), "gk": d.decay(d.K)},
        dplr,
        variant="dplr",
        gates=("gk",),
    ),
    Case(
        "generalized_delta_rule",
        ("chunk_iplr_delta_rule", "fused_recurrent_iplr_delta_rule"),
        lambda d: erasing(d) | {"q": d.unit()},
        dplr,
        variant="iplr",
    ),
    Case(
        "rwkv7",
        ("chunk_rwkv7", "fused_recurrent_rwkv7"),
        lambda d: erasing(d) | {"r": d.unit(), "w": d.decay(d.K).to(d.dtype)},
        lambda state, r, w, **rest: dplr(state, r, gk=w, **rest),
        shared=lambda d: {"scale": 0.5},
        gates=("w",),
    ),
    Case(
        "rwkv7",
        ("fused_mul_recurrent_rwkv7",),
        lambda d: (
            {"r": d.unit(), "w": d.decay(d.K), "k": d.unit(), "v": d.normal(d.H, d.V), "kk": d.unit()}
            | {"a": d.normal(d.H, d.K).sigmoid()}
        ),
        lambda state, r, w, k, v, kk, a: dplr(state, r, k, v, -kk, kk * a, w, 1.0),
        variant="mul",
    ),
]
SIGNATURES = {}
