"""The families that compute something around one or more passes of the shared recurrence, and log-linear attention."""

import math

import torch
import torch.nn.functional as F

from tests.ops.families.case import Case
from tests.ops.families.loops import outer, read, recur, running_softmax, steps, zeros

SLOTS = 6


def rwkv6(state, r, k, v, w, u):
    matrix, outputs = state[0] if state else zeros(v, k.shape[3], v.shape[3]), []
    for r_t, k_t, v_t, w_t in steps(r, k, v, w):
        outputs.append(read(matrix + outer(u * k_t, v_t), r_t) * r.shape[3] ** -0.5)
        matrix = w_t.exp()[..., None] * matrix + outer(k_t, v_t)
    return torch.stack(outputs, 1), [matrix]


def lightnet(state, q, k, v):
    weights, decay, z = running_softmax(k, state[1] if state else None)
    o, matrix = recur(state[:1], q, weights, v, decay)
    return o, [*matrix, z]


def gsa(state, q, k, v, s, g=None):
    keys, values = state[:2] or (zeros(k, k.shape[3], s.shape[3]), zeros(k, s.shape[3], v.shape[3]))
    group, outputs, carried = q.shape[2] // k.shape[2], [], []
    if g is None:
        s, g, *carried = running_softmax(s, state[2] if len(state) == 3 else None)
    for q_t, k_t, v_t, s_t, kept in steps(q, k, v, s, g.exp()):
        keys, values = keys * kept[..., None, :] + outer(k_t, s_t), kept[..., None] * values + outer(s_t, v_t)
        weights = (read(keys.repeat_interleave(group, dim=1), q_t) * q.shape[3] ** -0.5).softmax(-1)
        outputs.append(read(values.repeat_interleave(group, dim=1), weights))
    return torch.stack(outputs, 1), [keys, values, *carried]


def slots(d):
    """As wide as the keys at the kernels' size, so that both passes share their compiled code."""
    return 64 if d.K == 64 else SLOTS


def slot_tokens(d, group=1):
    g = d.decay(slots(d))
    return d.qkv() | {"q": d.normal(group * d.H, d.K), "s": (1 - g.exp()).to(d.dtype), "g": g}


def slot_state(d):
    return [d.state(d.H, d.K, slots(d)), d.state(d.H, slots(d), d.V)]


def oja(state, q, k, v, gv, beta):
    matrix, outputs = state[0] if state else zeros(v, k.shape[3], v.shape[3]), []
    for q_t, k_t, v_t, kept, beta_t in steps(q, k, v, gv.exp()[..., None, :], beta[..., None]):
        matrix = matrix * kept
        matrix = matrix + outer(beta_t * (k_t - read(matrix.mT, v_t)), v_t)
        outputs.append(read(matrix, q_t) * q.shape[3] ** -0.5)
    return torch.stack(outputs, 1), [matrix]


def oja_tokens(d):
    v = F.normalize(d.normal(d.H, d.V).float(), dim=-1).to(d.dtype)
    return {"q": d.unit(), "k": d.normal(d.H, d.K), "v": v, "gv": d.decay(d.V), "beta": d.fraction()}


def polynomial(weight, eps):
    def reference(state, q, k, v):
        weights = weight(torch.einsum("bthk,bshk->bhts", q, k) * q.shape[3] ** -0.5).tril()
        return torch.einsum("bhts,bshv->bthv", weights / (weights.sum(-1, keepdim=True) + eps), v), []

    return reference


def polynomial_case(family, forms, weight, eps, **fields):
    return Case(
        family,
        forms,
        lambda d: d.qkv() | {"q": d.normal(d.H, d.K), "k": d.normal(d.H, d.K)},
        polynomial(weight, eps),
        state=lambda d: [],
        call=lambda function, arguments, state: (function(**arguments), []),
        kernel_sizes={"K": 16},
        lacks={"state": "it has none"},
        **fields,
    )


def descend(system, q, x, iterations, damping=1e-5):
    r = p = q - read(system, x)
    for _ in range(iterations):
        size = r.square().sum(-1, keepdim=True)
        alpha = size / ((p * read(system, p)).sum(-1, keepdim=True) + damping)
        x, r = x + alpha * p, r - alpha * read(system, p)
        p = r + p * r.square().sum(-1, keepdim=True) / (size + damping)
    return x


def descend_implicitly(system, q, iterations):
    """The solution's gradient goes through the same system, and on to the residual."""

    def solve_again(gradient):
        reach = gradient.abs().amax(-1, keepdim=True).clamp(min=1e-300)
        return reach * descend(system.detach(), gradient / reach, 0 * gradient, iterations, 1e-10)

    x = descend(system, q, 0 * q, iterations).detach()
    residual = q - read(system.mT, x)
    if residual.requires_grad:
        residual.register_hook(solve_again)
    return x + (residual - residual.detach())


def mesa_net(state, q, k, v, g, beta, lamb, max_CG_iteration=30, solve=None):
    h_kk, h_kv = state or [zeros(k, k.shape[3], k.shape[3])] * 2
    outputs = []
    for q_t, k_t, v_t, kept, beta_t in steps(q, k, v, g.exp()[..., None, None], beta[..., None]):
        h_kk, h_kv = kept * h_kk + outer(beta_t * k_t, k_t), kept * h_kv + outer(beta_t * k_t, v_t)
        system = h_kk + torch.diag_embed(lamb)
        outputs.append(read(h_kv, solve(system, q_t) if solve else descend_implicitly(system, q_t, max_CG_iteration)))
    return torch.stack(outputs, 1), [h_kk, h_kv]


def mesa_state(d):
    root = d.state(d.H, d.K, d.K)
    return [root @ root.mT / d.K, d.state(d.H, d.K, d.K)]


def call_mesa_net(function, arguments, state):
    h_kk, h_kv = state or (None, None)
    o, *final = function(**arguments, h_kk_init=h_kk, h_kv_init=h_kv, output_final_state=True)
    return o, final


def cyfa(state, q, k, v, g, delta, beta, readout, q_norm_weight, k_norm_weight, q_norm_eps, k_norm_eps):
    period = readout.shape[1]
    keys, values, clock = state or (zeros(k, k.shape[3], period + 1), zeros(k, period + 1, v.shape[3]), zeros(k))
    q = q / (q.square().mean(-1, keepdim=True) + q_norm_eps).sqrt() * q_norm_weight
    k = k / (k.square().mean(-1, keepdim=True) + k_norm_eps).sqrt() * k_norm_weight
    frequencies = torch.arange((period + 1) // 2).to(q)
    sizes = ((2 - (frequencies == 0).to(q)) / period).sqrt()

    def turn(place):
        return torch.exp(2j * math.pi * frequencies * place[..., None] / period)

    def features(place):
        return torch.view_as_real(sizes * turn(place)).flatten(-2)

    def rotated(x, place):
        return torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turn(place)).flatten(-2)

    reader, outputs = readout @ features(torch.arange(period).to(q)), []
    for q_t, k_t, v_t, kept, delta_t, beta_t in steps(q, k, v, g.exp()[..., None, None], delta, beta[..., None]):
        clock = clock + delta_t
        write = beta_t * features(-clock)
        keys, values = kept * keys + outer(k_t, write), kept * values + outer(write, v_t)
        weights = read(reader.mT, rotated(read(keys, q_t) * q.shape[3] ** -0.5, clock)).softmax(-1)
        outputs.append(read(values, rotated(read(reader, weights), -clock)))
    return torch.stack(outputs, 1), [keys, values, clock]


def cyfa_parameters(d):
    period = slots(d) - 1
    weights = {"q_norm_weight": 0.5 + torch.rand(d.K), "k_norm_weight": 0.5 + torch.rand(d.K)}
    readout = torch.eye(period) + torch.randn(d.H, period, period) / period
    return weights | {"readout": readout, "q_norm_eps": 1e-5, "k_norm_eps": 1e-2}


def log_linear(state, q, k, v, g, level_scales):
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    outputs, decays = [v[:, :0]], g[:, :0]
    for t in range(q.shape[1]):
        decays = torch.cat([decays + g[:, t, None], torch.zeros_like(g[:, :1])], 1)
        scales = level_scales[:, t][..., [(t ^ s).bit_length() for s in range(t + 1)]].mT
        weights = scales * decays.exp() * (q[:, t, None] * k[:, : t + 1]).sum(-1)
        outputs.append((weights[..., None] * v[:, : t + 1]).sum(1, keepdim=True))
    return torch.cat(outputs, 1), []


CASES = [
    Case(
        "rwkv6",
        ("chunk_rwkv6", "fused_recurrent_rwkv6"),
        lambda d: {"r": d.unit(), "k": d.unit(), "v": d.normal(d.H, d.V), "w": d.decay(d.K)},
        rwkv6,
        shared=lambda d: {"u": torch.randn(d.H, d.K)},
        gates=("w",),
    ),
    Case(
        "lightnet",
        ("chunk_lightnet", "fused_recurrent_lightnet"),
        lambda d: d.qkv() | {"k": d.normal(d.H, d.K)},
        lightnet,
        state=lambda d: [*d.matrix(), d.state(1, d.H, d.K)],
    ),
    Case("gsa", ("chunk_gsa", "fused_recurrent_gsa"), slot_tokens, gsa, state=slot_state, gates=("g",)),
    Case(
        "gsa",
        ("chunk_gsa", "fused_recurrent_gsa"),
        lambda d: slot_tokens(d, group=2),
        gsa,
        state=slot_state,
        variant="grouped",
        lacks={"kernels": "the heads are repeated before they reach a kernel"},
    ),
    Case(
        "abc",
        ("chunk_abc", "chunk_gsa", "fused_recurrent_gsa"),
        lambda d: d.qkv() | {"q": d.normal(d.H, d.K), "s": d.normal(d.H, slots(d))},
        gsa,
        state=lambda d: [*slot_state(d), d.state(1, d.H, slots(d))],
    ),
    Case("gated_oja_rule", ("chunk_gated_oja_rule", "fused_recurrent_gated_oja_rule"), oja_tokens, oja, gates=("gv",)),
    polynomial_case("based", ("fused_chunk_based", "parallel_based"), lambda c: 1 + c + c * c / 2, 1e-6),
    # A token with only small weights makes these ill-conditioned: in float32 the reference itself is off by 3e-5.
    polynomial_case("rebased", ("parallel_rebased",), torch.square, 1e-5, slack={"dq": 5, "dk": 5}),
    Case(
        "mesa_net",
        ("chunk_mesa_net",),
        lambda d: d.qkv() | {"v": d.normal(d.H, d.K), "g": d.decay(), "beta": d.fraction()},
        mesa_net,
        state=mesa_state,
        shared=lambda d: {"lamb": 0.25 + torch.rand(d.H, d.K), "max_CG_iteration": 2},
        call=call_mesa_net,
        gates=("g",),
    ),
    Case(
        "cyfa",
        ("chunk_cyfa", "fused_recurrent_cyfa", "naive_recurrent_cyfa"),
        lambda d: d.qkv() | {"g": d.decay(), "delta": d.fraction(), "beta": d.fraction()},
        cyfa,
        state=lambda d: [*slot_state(d), 20 * d.state(d.H).abs()],
        shared=cyfa_parameters,
        # Sums of terms of both signs over the tokens, through two passes. That of the first clock is over them all.
        slack={"ddelta": 2, "dq_norm_weight": 2, "dk_norm_weight": 2, "dstate2": 4},
        gates=("g",),
    ),
    Case(
        "log_linear_attn",
        ("chunk_log_linear_attn",),
        lambda d: (
            {"q": d.normal(1, d.K), "k": d.normal(1, d.K), "v": d.normal(d.H, d.V)}
            | {"g": d.decay(), "level_scales": d.normal(d.H, 11).abs()}
        ),
        log_linear,
        state=lambda d: [],
        gates=("g",),
    ),
]
SIGNATURES = {
    "chunk_abc": "q, k, v, s, initial_state=None, output_final_state=False",
    "fused_chunk_based": "q, k, v, scale=None, use_norm=True",
    "parallel_based": "q, k, v, scale=None, use_norm=True",
    "chunk_cyfa": "q, k, v, g, delta, beta, readout, q_norm_weight, k_norm_weight, q_norm_eps, k_norm_eps, "
    "scale=None, initial_state=None, output_final_state=False, cu_seqlens=None, cu_seqlens_cpu=None, "
    "checkpoint_level=0",
    "fused_recurrent_cyfa": "q, k, v, g, delta, beta, readout, q_norm_weight, k_norm_weight, q_norm_eps, k_norm_eps, "
    "scale=None, initial_state=None, output_final_state=False, cu_seqlens=None",
    "naive_recurrent_cyfa": "q, k, v, g, delta, beta, readout, q_norm_weight, k_norm_weight, q_norm_eps, k_norm_eps, "
    "scale=None, initial_state=None, output_final_state=False, cu_seqlens=None",
    "chunk_gated_oja_rule": "q, k, v, gv, beta, scale=None, initial_state=None, output_final_state=False, "
    "use_q_l2norm=False, use_k_l2norm=False, cu_seqlens=None, cu_seqlens_cpu=None",
    "fused_recurrent_gated_oja_rule": "q, k, v, gv=None, beta=None, scale=None, initial_state=None, "
    "output_final_state=False, use_q_l2norm=False, use_k_l2norm=False, cu_seqlens=None",
    "chunk_gsa": "q, k, v, s, g=None, scale=None, initial_state=None, output_final_state=False, checkpoint_level=2, "
    "cu_seqlens=None, cu_seqlens_cpu=None",
    "fused_recurrent_gsa": "q, k, v, s, g=None, scale=None, initial_state=None, output_final_state=False, "
    "reverse=False, cu_seqlens=None",
    "chunk_lightnet": "q, k, v, scale=None, initial_state=None, output_final_state=False, state_v_first=False, "
    "cu_seqlens=None",
    "fused_recurrent_lightnet": "q, k, v, scale=None, initial_state=None, output_final_state=False, "
    "state_v_first=False, cu_seqlens=None",
    "chunk_log_linear_attn": "q, k, v, g, level_scales, initial_state=None, output_final_state=False, "
    "cu_seqlens=None, scale=1.0",
    "chunk_mesa_net": "q, k, v, g, beta, lamb, h_kk_init=None, h_kv_init=None, output_final_state=False, "
    "max_CG_iteration=30, use_qk_l2norm_in_kernel=False, cu_seqlens=None, cu_seqlens_cpu=None",
    "mesa_net_decoding_one_step": "q, k, v, g, lamb, beta, prev_h_kk, prev_h_kv, max_CG_iteration=30",
    "naive_mesa_net_decoding_one_step": "q, k, v, g, lamb, beta, prev_h_kk, prev_h_kv, max_CG_iteration=30",
    "naive_mesa_net_exact": "q, k, v, g, lamb, beta, h_kk_init=None, h_kv_init=None",
    "parallel_rebased": "q, k, v, eps=1e-05, use_scale=True, use_normalize=True, return_both=False",
    "chunk_rwkv6": "r, k, v, w, u, scale=None, initial_state=None, output_final_state=False, cu_seqlens=None, "
    "cu_seqlens_cpu=None",
    "fused_recurrent_rwkv6": "r, k, v, w, u, scale=None, initial_state=None, output_final_state=False, reverse=False, "
    "cu_seqlens=None",
}
