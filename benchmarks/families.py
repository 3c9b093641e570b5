"""One shape for each recurrence, in bfloat16. Only public names are used, so it runs on whichever `fla` is on the path.

`cases()[name]()` draws a row's inputs and returns its two passes: the forward alone, and with the backward.
"""

from collections.abc import Callable
from functools import cached_property, partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.meters import Work, back_end, peak_mib, summarise, wall_and_gpu_ms

Passes = tuple[Work, Work]
STATE: dict[str, Any] = {"output_final_state": True}
L2 = STATE | {"use_qk_l2norm_in_kernel": True}
SLOTS = 64


class Draw:
    """Inputs [B, T, H, ...]. The heads range from almost no decay to a strong one, as those of trained models do."""

    def __init__(self, device: str, B: int = 8, T: int = 4096, H: int = 16, K: int = 128, V: int = 128) -> None:
        torch.manual_seed(0)
        self.device, self.H, self.K = device, H, K
        self.normal = partial(torch.randn, B, T, H, device=device, dtype=torch.bfloat16)
        self.q, self.k, self.v = self.normal(K), self.normal(K), self.normal(V)
        self.qkv, self.beta = (self.q, self.k, self.v), self.normal().sigmoid()
        self.g, self.gk = self.decay(), self.decay(K)

    def decay(self, *channels: int) -> Tensor:
        rates = torch.logspace(-4, 0, self.H, device=self.device).view(-1, *[1] * len(channels))
        return -F.softplus(self.normal(*channels).float()) * rates

    def fraction(self, *channels: int) -> Tensor:
        return self.normal(*channels).sigmoid()

    def parameter(self, *shape: int) -> Tensor:
        return 0.5 + torch.rand(*shape, device=self.device)

    @cached_property
    def unit(self) -> Tensor:
        return F.normalize(self.k, dim=-1)

    def low_rank(self) -> tuple[Tensor, Tensor]:
        return -self.unit, self.unit * self.beta[..., None]


def op(module: str, name: str = "") -> Any:
    return getattr(import_module(f"fla.ops.{module}"), name or f"chunk_{module}")


def passes(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Passes:
    """Each tensor among `arguments` gets a gradient, from that of the first result."""
    arguments = tuple(x.detach().requires_grad_() if isinstance(x, Tensor) else x for x in arguments)
    leaves = [x for x in arguments if isinstance(x, Tensor)]
    upstream: dict[str, Tensor] = {}

    def output() -> Tensor:
        result = function(*arguments, **keywords)
        return result if isinstance(result, Tensor) else result[0]

    def both() -> Any:
        o = output()
        if not upstream:
            upstream["o"] = torch.randn_like(o)
        return torch.autograd.grad(o, leaves, upstream["o"])

    return torch.no_grad()(output), both


def slots(d: Draw) -> Passes:
    g = d.decay(SLOTS)
    return passes(op("gsa"), *d.qkv, (1 - g.exp()).bfloat16(), g.bfloat16(), **STATE)


def cyfa(d: Draw) -> Passes:
    readout = torch.eye(SLOTS - 1, device=d.device).repeat(d.H, 1, 1)
    parameters = (x.bfloat16() for x in (readout, d.parameter(d.K), d.parameter(d.K)))
    return passes(op("cyfa"), *d.qkv, d.g, d.fraction(), d.beta, *parameters, 1e-6, 1e-6, **STATE)


def two_steps(d: Draw) -> Passes:
    k, v, beta = (torch.cat([x, x.flip(0)], 1) for x in (d.k, d.v, d.beta))
    return passes(op("gated_delta_product"), d.q, k, v, d.g, beta, 2, **L2)


def rwkv4(d: Draw) -> Passes:
    k, v = d.k.flatten(2), d.v.flatten(2)
    state = torch.zeros(len(k), 3, 1, k.shape[2], device=d.device)
    state[:, 2] = -1e30
    function = partial(op("rwkv4", "fused_recurrent_rwkv4"), state=state)
    return passes(function, -d.parameter(k.shape[2]), d.parameter(k.shape[2]), k, v)


def log_linear(d: Draw) -> Passes:
    scales = d.fraction((d.q.shape[1] - 1).bit_length() + 1)
    return passes(op("log_linear_attn"), *(x[:, :, :1].contiguous() for x in (d.q, d.k)), d.v, d.g, scales)


def mesa_net(d: Draw) -> Passes:
    return passes(op("mesa_net"), *d.qkv, d.g, d.beta, d.parameter(d.H, d.K), **L2)


def iso_kdn(d: Draw, form: str = "chunk", **state: Any) -> Passes:
    omega, r = (F.softplus(d.normal().float()) + 0.01 for _ in range(2))
    return passes(op("iso_kdn", f"{form}_iso_kdn"), *d.qkv, d.gk, omega, r, **L2, **state)


def oja_rule2(d: Draw, form: str = "chunk", **state: Any) -> Passes:
    function = op("gated_oja_rule2", f"{form}_gated_oja_rule2")
    return passes(function, d.q, d.v, d.unit, d.gk, d.fraction(d.K), d.fraction(d.K), **L2, **state)


def bounded_kda(d: Draw) -> Passes:
    """As a layer with a `lower_bound` of -5 calls it."""
    rates, bias = torch.zeros(d.H, device=d.device), d.parameter(d.H * d.K) - 1

    def call(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, A_log: Tensor, dt_bias: Tensor) -> Any:
        gate = {"use_gate_in_kernel": True, "safe_gate": True, "lower_bound": -5.0}
        return op("kda")(q, k, v, g, beta, A_log=A_log, dt_bias=dt_bias, **gate, **L2)

    return passes(call, *d.qkv, d.normal(d.K), d.beta, rates, bias)


def gka(d: Draw, form: str = "chunk", **state: Any) -> Passes:
    q, alpha = F.normalize(d.q, dim=-1), d.fraction().float()
    return passes(op("gka", f"{form}_gka"), q, d.unit, d.v, d.g, d.g.clone(), alpha, **STATE, **state)


def triadic(d: Draw, form: str = "chunk", slices: int = 8, **state: Any) -> Passes:
    k2, q2 = (F.normalize(d.normal(slices), dim=-1) for _ in range(2))
    function = op("triadic_gdn", f"{form}_triadic_gdn")
    return passes(function, F.normalize(d.q, dim=-1), d.unit, d.v, k2, q2, d.decay(slices), d.beta, **STATE, **state)


def slstm(d: Draw) -> Passes:
    weight = torch.randn(d.H, 4, d.K, d.K, device=d.device).bfloat16() / d.K
    return passes(op("slstm", "fused_recurrent_slstm"), d.normal(4, d.K).transpose(2, 3).contiguous(), weight)


def momentum(d: Draw) -> Passes:
    log_mu = F.logsigmoid(d.normal().float())
    return passes(
        op("momentum_delta_rule"), *d.qkv, d.g, log_mu, d.normal(d.K) / 4 + d.k, d.beta, d.fraction(), **STATE
    )


def ttt(d: Draw, form: str = "chunk") -> Passes:
    w, b = (d.parameter(d.H, d.K).bfloat16() for _ in range(2))
    return passes(op("ttt", f"{form}_ttt_linear"), d.q, d.unit, d.v, w, b, d.fraction(1) / 100, **STATE)


def titans(d: Draw) -> Passes:
    w, b = (d.parameter(d.H, d.K).bfloat16() for _ in range(2))
    rates = [d.fraction(1) / 100, d.fraction(1) / 100, d.fraction(1)]
    q, k, v, *rates = (x.transpose(1, 2).contiguous() for x in (d.q, d.unit, d.v, *rates))
    return passes(op("titans", "chunk_titans_linear"), q, k, v, w, b, *rates, 1e-6, 16, None, True)


def hyper_connections(d: Draw, writes: bool, streams: int = 4) -> Passes:
    x = torch.stack([d.normal(d.K).flatten(2) for _ in range(streams)], 2)
    weights, mixing = d.parameter(*x.shape[:3]), d.parameter(*x.shape[:3], streams)
    if writes:
        return passes(op("hc", "fused_hc_post"), x, d.v.flatten(2), weights, mixing)
    return passes(op("hc", "fused_hc_pre"), x, weights)


def dynamic_conv(d: Draw, rank: int = 16, width: int = 4) -> Passes:
    x = d.v.flatten(2)
    shapes = (rank, x.shape[2]), (x.shape[2] * width, rank), (x.shape[2] * width,)
    weights = (0.02 * torch.randn(shape, device=d.device, dtype=x.dtype) for shape in shapes)
    function = import_module("fla.modules.dynamic_conv").dynamic_conv1d
    return passes(function, x, d.k.flatten(2), *weights, activation="silu")


def decoding(row: Callable[..., Passes], *parts: Callable[[Draw], Tensor]) -> Callable[[Draw], Passes]:
    """One token of `row`, from a state with those parts. Only the forward pass is timed."""

    def build(d: Draw) -> Passes:
        state = tuple(part(d) for part in parts)
        forward, _ = row(d, "fused_recurrent", initial_state=state if len(state) > 1 else state[0])
        return forward, forward

    return build


def identity(d: Draw, *slices: int) -> Tensor:
    return torch.eye(d.K, device=d.device).repeat(len(d.q), d.H, *slices, 1, 1)


LOW_RANK = "generalized_delta_rule"
ROWS: dict[str, Callable[[Draw], Passes]] = {
    "linear_attn": lambda d: passes(op("linear_attn"), d.q.sigmoid(), d.k.sigmoid(), d.v, normalize=True, **STATE),
    "retention": lambda d: passes(op("retention"), *d.qkv, **STATE),
    "lightning_attn": lambda d: passes(op("lightning_attn"), *d.qkv, 12, 24, **STATE),
    "simple_gla": lambda d: passes(op("simple_gla"), *d.qkv, d.g, **STATE),
    "gla": lambda d: passes(op("gla"), *d.qkv, d.gk, **STATE),
    "rwkv6": lambda d: passes(op("rwkv6"), *d.qkv, d.gk.bfloat16(), d.parameter(d.H, d.K).bfloat16(), **STATE),
    "lightnet": lambda d: passes(op("lightnet"), *d.qkv, **STATE),
    "gsa": slots,
    "abc": lambda d: passes(op("abc"), *d.qkv, d.normal(SLOTS), **STATE),
    "based": lambda d: passes(op("based", "fused_chunk_based"), *d.qkv),
    "rebased": lambda d: passes(op("rebased", "parallel_rebased"), *d.qkv),
    "cyfa": cyfa,
    "mesa_net": mesa_net,
    "log_linear_attn": log_linear,
    "delta_rule": lambda d: passes(op("delta_rule"), *d.qkv, d.beta, **L2),
    "gated_delta_rule": lambda d: passes(op("gated_delta_rule"), *d.qkv, d.g, d.beta, **L2),
    "kda": lambda d: passes(op("kda"), *d.qkv, d.gk, d.beta, **L2),
    "kda: long": lambda d: passes(op("kda"), *d.qkv, d.gk, d.beta, **L2),
    "kda: strong gates": lambda d: passes(op("kda"), *d.qkv, -5 * F.softplus(d.normal(d.K).float()), d.beta, **L2),
    "kda: bounded gates": bounded_kda,
    "gdn2": lambda d: passes(op("gdn2"), *d.qkv, d.gk, d.fraction(d.K), d.fraction(d.K), **L2),
    "comba": lambda d: passes(op("comba"), *d.qkv, d.k * d.fraction(d.K), d.g, d.beta, **L2),
    "gated_delta_product": two_steps,
    "gated_oja_rule": lambda d: passes(op("gated_oja_rule"), d.q, d.v, d.unit, d.gk, d.beta, **STATE),
    "precond_gated_delta_rule": lambda d: passes(
        op("precond_gated_delta_rule"), *d.qkv, d.decay(), d.g, d.fraction(), d.beta, **STATE
    ),
    "precond_kda": lambda d: passes(op("precond_kda"), *d.qkv, d.gk, d.g, d.fraction(), d.beta, **STATE),
    "iplr": lambda d: passes(op(LOW_RANK, "chunk_iplr_delta_rule"), *d.qkv, *d.low_rank(), **STATE),
    "dplr": lambda d: passes(op(LOW_RANK, "chunk_dplr_delta_rule"), *d.qkv, *d.low_rank(), d.gk, **STATE),
    "rwkv7": lambda d: passes(op("rwkv7"), d.q, d.gk.clamp(min=-0.6).bfloat16(), d.k, d.v, *d.low_rank(), **STATE),
    "hgrn": lambda d: passes(op("hgrn"), d.v.flatten(2), d.gk.flatten(2).bfloat16(), **STATE),
    "rwkv4": rwkv4,
    "atk": lambda d: passes(op("atk", "chunk_atk_fwd"), d.unit, d.beta, d.g),
    "iso_kdn": iso_kdn,
    "gated_oja_rule2": oja_rule2,
    "gka": gka,
    "triadic_gdn": triadic,
    "triadic_gdn: 2 slices": partial(triadic, slices=2),
    "slstm": slstm,
    "momentum_delta_rule": momentum,
    "ttt": ttt,
    "ttt: fused": partial(ttt, form="fused_chunk"),
    "titans": titans,
    "hc_pre": partial(hyper_connections, writes=False),
    "hc_post": partial(hyper_connections, writes=True),
    "dynamic_conv": dynamic_conv,
    "iso_kdn: a token": decoding(iso_kdn, identity, lambda d: d.parameter(len(d.q), d.H)),
    "gated_oja_rule2: a token": decoding(oja_rule2, identity),
    "gka: a token": decoding(gka, identity, identity),
    "triadic_gdn: a token": decoding(triadic, lambda d: identity(d, 8)),
}
SIZES = {  # where they are not those of `Draw`
    "based": {"K": 16},
    "rebased": {"K": 16},
    "kda: long": {"B": 1, "T": 32768},
    "rwkv7": {"H": 32, "K": 64, "V": 64},
    "triadic_gdn": {"B": 4},
    "slstm": {"T": 1024, "K": 64, "V": 64},
    "ttt": {"T": 2048},
    "ttt: fused": {"T": 2048},
    "titans": {"T": 1024, "K": 64, "V": 64},
    "hc_pre": {"B": 2},
    "hc_post": {"B": 2},
    **{name: {"B": 16, "T": 1} for name in ROWS if name.endswith("a token")},
}


def cases(device: str = "cuda", **sizes: int) -> dict[str, Callable[[], Passes]]:
    def build(name: str) -> Passes:
        return ROWS[name](Draw(device, **SIZES.get(name, {}) | sizes))

    return {name: partial(build, name) for name in ROWS}


def measure(build: Callable[[], Passes]) -> dict[str, Any]:
    """If the backward pass raises, the row keeps the forward's figures."""
    row: dict[str, Any] = {}
    try:
        forward, both = build()
        row["forward ms"], row["on the GPU"] = wall_and_gpu_ms(forward)
        row["forward peak MiB"] = peak_mib(forward)
        row["both ms"], row["both on the GPU"] = wall_and_gpu_ms(both)
        row["peak MiB"], row["back end"] = peak_mib(both), back_end(both)
    except Exception as error:  # upstream FLA lacks some backward passes, or refuses them on some Triton releases
        row["error"] = summarise(error)
    return row
