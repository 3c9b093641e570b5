"""The cases that run on the elementwise scan, among them two internal functions that have no row in the table."""

from dataclasses import replace

import torch

from fla.ops.atk import precondition
from fla.ops.core.linear_scan import running_softmax
from tests.ops.families import cases_scan, loops
from tests.ops.families.case import Case
from tests.ops.families.table import BY_NAME


def both(weights, decay, z):
    return torch.cat([weights, decay.to(weights.dtype)], -1), [z]


def normalized_atk(state, k, **arguments):
    scaled, state = cases_scan.atk(state, cases_scan.unit(k), **arguments)
    return torch.cat([scaled, cases_scan.unit(k)], -1), state


def call_normalized_atk(_, a, state):
    operands = (a["k"], a["log_g"], a["beta"], a["log_atk_scale"], state[0] if state else None, a.get("cu_seqlens"))
    scaled, final, normal = precondition(*operands, a["x"], a["eps"], True, ("g", "beta"))
    return torch.cat([scaled, normal], -1), [final]


SOFTMAX = Case(
    "running softmax",
    ("chunk_lightnet",),
    lambda d: {"x": 3 * d.normal(d.H, d.K)},
    lambda state, x: both(*loops.running_softmax(x, state[0] if state else None)),
    state=lambda d: [d.state(1, d.H, d.K)],
    call=lambda _, a, state: both(*running_softmax(a["x"], state[0] if state else None, a.get("cu_seqlens"))),
)
NORMALIZED_ATK = replace(BY_NAME["atk"], reference=normalized_atk, call=call_normalized_atk, variant="normalized")
SCANS = [BY_NAME["hgrn"], BY_NAME["mamba"], BY_NAME["rwkv4"], BY_NAME["atk"], NORMALIZED_ATK, SOFTMAX]
