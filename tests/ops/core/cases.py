"""Inputs for the gated delta rule, and the check against the float64 token loop."""

import torch
import torch.nn.functional as F

from fla.kernels.args import Inputs
from fla.ops.core.arguments import RecurrenceVariant
from fla.ops.core.dispatch import run
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from tests.ops.core.reference import expected, results, token_loop
from tests.support.compare import assert_near
from tests.support.tolerances import OP_TOLERANCE, SUMMED

FORMS = {"chunk": chunk_gated_delta_rule, "recurrent": fused_recurrent_gated_delta_rule}
GRID = {
    "additive, head": RecurrenceVariant("additive"),
    "additive, channel": RecurrenceVariant("additive", by_channel=True),
    "delta, channel": RecurrenceVariant("delta", erase=True, by_channel=True),
    "probe, head": RecurrenceVariant("probe", erase=True),
    "early probe, head": RecurrenceVariant("probe", erase=True, probe_first=True),
    "probe, channel": RecurrenceVariant("probe", erase=True, by_channel=True),
    "low rank, head": RecurrenceVariant("low rank", erase=True, probe_first=True),
    "low rank, channel": RecurrenceVariant("low rank", erase=True, by_channel=True, probe_first=True),
}


def make(
    device,
    length=130,
    *,
    dtype=torch.bfloat16,
    batch=1,
    heads=2,
    value_heads=None,
    keys=64,
    values=64,
    offsets=None,
    state=True,
):
    """Unit keys, beta in (0, 1), and heads that range from slow to fast decay."""
    value_heads = value_heads or heads
    gates = (batch, length, value_heads)
    arguments = {
        "q": F.normalize(torch.randn(batch, length, heads, keys), dim=-1).to(dtype),
        "k": F.normalize(torch.randn(batch, length, heads, keys), dim=-1).to(dtype),
        "v": torch.randn(*gates, values).to(dtype),
        "g": -torch.rand(gates) * torch.logspace(-2, 0, value_heads),
        "beta": torch.rand(gates).to(dtype),
    }
    if offsets is not None:
        arguments["cu_seqlens"] = torch.tensor(offsets)
    if state:
        arguments["initial_state"] = torch.randn(len(offsets) - 1 if offsets else batch, value_heads, keys, values)
    return {name: x.to(device) for name, x in arguments.items()}


def as_a_layer_calls(arguments, **options):
    """The same shapes as raw projections, with every activation left to the op."""
    g, state = arguments["g"], arguments.get("initial_state")
    raw = {name: torch.randn_like(arguments[name]) for name in ("q", "k", "g", "beta")}
    rates = {"A_log": torch.linspace(-3, 1, g.shape[2]).to(g), "dt_bias": torch.randn(g.shape[2]).to(g)}
    flags = ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "state_v_first")
    transposed = {} if state is None else {"initial_state": state.mT.contiguous()}
    return arguments | raw | rates | dict.fromkeys(flags, True) | transposed | options


def run_by_name(kind, q, k, v, **keywords):
    return run(kind, q, k, v, **keywords)


def for_kind(kind, arguments):
    """Turns arguments of the gated delta rule into those of another update or decay."""
    erase_only = ("beta", "use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel")
    arguments = {name: x for name, x in arguments.items() if kind.erase or name not in erase_only}
    if kind.by_channel:
        g, size = arguments["g"], arguments["q"].shape[-1]
        arguments["g"] = g[..., None] * 2 * torch.rand(*g.shape, size).to(g)
        if "dt_bias" in arguments:
            arguments["dt_bias"] = torch.randn(g.shape[2] * size).to(g)
    if kind.name in ("probe", "low rank"):
        arguments.pop("use_qk_l2norm_in_kernel", None)
        k = arguments["k"] = F.normalize(arguments["k"], dim=-1)
        arguments["probe"] = k * torch.rand_like(k) + 0.02 * torch.randn_like(k)
    if kind.name == "low rank":
        arguments["direction"], arguments["k"] = -k, F.normalize(torch.randn_like(k), dim=-1)
        if arguments.get("use_gate_in_kernel"):
            arguments["g"] = -F.softplus(arguments["g"])
        fused = ("beta", "A_log", "dt_bias", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel")
        arguments = {name: x for name, x in arguments.items() if name not in fused}
    return arguments


def count_segments(arguments, erase=True):
    """Into how many parts the kernels split the longest sequence."""
    from fla.kernels.recurrence.plan import Plan  # needs Triton, which the other helpers do not

    q, k, v = (arguments[name] for name in "qkv")
    plan = Plan(Inputs(q, k, v, *[None] * 5, cu_seqlens := arguments.get("cu_seqlens")), erase)
    tokens = q.shape[1] if cu_seqlens is None else int(cu_seqlens.diff().max())
    chunks = -(-tokens // plan.tiling.sizes["CHUNK"])
    return -(-chunks // plan.cuts.span) if plan.cuts.number and chunks > plan.cuts.longest else 1


def assert_matches_token_loop(function, arguments, tolerance=None, reference=token_loop):
    """Compares the output, the final state and every gradient, and returns them."""
    actual, dtype = results(function, arguments), arguments["v"].dtype
    assert actual["o"].dtype == dtype and actual["state"].dtype == torch.float32
    for name, value in expected(arguments, reference=reference).items():
        assert_near(actual[name], value, (tolerance or OP_TOLERANCE[dtype]) * SUMMED.get(name, 1), name)
    return actual
