"""The families that train their state as they go."""

import torch

from tests.ops.families.case import Case
from tests.ops.families.loops import outer, read, steps, zeros

BLOCK, EPS = 16, 1e-6
ON_A_CPU = {"cpu op": "it is plain PyTorch there", "packed compile": "there it reads the offsets on the host"}


def momentum_delta_rule(state, q, k, v, log_alpha, log_mu, p, beta, eta, plain=False):
    (S, U), outputs = state[0].unbind(1) if state else [zeros(v, k.shape[3], v.shape[3])] * 2, []
    if not plain:
        q, k, p = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k, p))
        p = p * log_alpha.exp()[..., None]
    rates = (x[..., None, None] for x in (log_alpha.exp(), log_mu.exp(), beta, eta))
    for q_t, k_t, v_t, p_t, alpha_t, mu_t, beta_t, eta_t in steps(q, k, v, p, *rates):
        U = mu_t * U - eta_t * outer(k_t, v_t - read(S, p_t))
        S = alpha_t * S - beta_t * U
        outputs.append(read(S, q_t) * q.shape[3] ** -0.5)
    return torch.stack(outputs, 1), [torch.stack([S, U], 1)]


def momentum_tokens(d):
    tokens = d.qkv() | {"log_alpha": d.decay(), "log_mu": d.decay() - 0.5, "beta": d.fraction(), "eta": d.fraction()}
    return tokens | {"p": tokens["k"] + d.unit() / 4}


def call_momentum(function, arguments, state):
    """The table's states lead with the sequence, and this op's with the choice of S or U."""
    o, final = function(**arguments, initial_state=state[0].transpose(0, 1) if state else None, output_final_state=True)
    return o, [final.transpose(0, 1)]


def norm(y, w, b):
    return w * (y - y.mean(-1, keepdim=True)) / (y.var(-1, correction=0, keepdim=True) + EPS).sqrt() + b


def loss_gradient(y, target, w, b):
    """By autograd, so that it shares no formula with the ops."""
    return torch.func.grad(lambda y: (norm(y, w, b) - target).square().sum() / 2)(y)


def ttt(state, q, k, v, w, b, eta):
    size, outputs = q.shape[3], []
    W, c = state or (zeros(v, size, size), zeros(v, 1, size))
    for t, (q_t, k_t, v_t, eta_t) in enumerate(steps(q, k, v, eta[..., None])):
        if t % BLOCK == 0:
            W0, c0, dW, dc = W, c, 0, 0
        u = loss_gradient(read(W0, k_t) + c0[:, :, 0], v_t - k_t, w, b)
        dW, dc = dW + outer(k_t, u), dc + u[:, :, None]
        W, c = W0 - eta_t * dW, c0 - eta_t * dc
        y = read(W, q_t) * size**-0.5 + c[:, :, 0]
        outputs.append(y + norm(y, w, b))
    return torch.stack(outputs, 1), [W, c]


def call_ttt(function, arguments, state):
    W, c = state or (None, None)
    o, *final = function(**arguments, initial_state=W, initial_state_bias=c, output_final_state=True)
    return o, final


def titans(state, q, k, v, w, b, theta, alpha, eta):
    W, U, outputs = state[0] if state else zeros(v, q.shape[3], q.shape[3]), 0, []
    rates = (x[..., None] for x in (theta, alpha, eta))
    for t, (q_t, k_t, v_t, theta_t, alpha_t, eta_t) in enumerate(steps(q, k, v, *rates)):
        if t % BLOCK == 0:
            W0 = W
        U = eta_t * U - 2 * theta_t * outer(k_t, loss_gradient(read(W0, k_t), v_t - k_t, w, b))
        W = (1 - alpha_t) * W + U
        y = read(W, q_t)
        outputs.append(y + norm(y, w, b))
    return torch.stack(outputs, 1), [W]


def call_titans(function, arguments, state):
    """This op has heads before time."""
    arguments = {name: x.transpose(1, 2) if getattr(x, "ndim", 0) == 4 else x for name, x in arguments.items()}
    given = state[0] if state else None
    o, final = function(**arguments, eps=EPS, chunk_size=BLOCK, initial_state=given, output_final_state=True)
    return o.transpose(1, 2), [final]


def square_tokens(d, **largest_rates):
    rates = {name: largest * d.fraction()[..., None] for name, largest in largest_rates.items()}
    return d.qkv() | {"v": d.normal(d.H, d.K)} | rates


def norm_parameters(d):
    return {"w": 1 + torch.randn(d.H, d.K) / 4, "b": torch.randn(d.H, d.K) / 4}


CASES = [
    Case(
        "momentum_delta_rule",
        ("chunk_momentum_delta_rule", "fused_recurrent_momentum_delta_rule"),
        momentum_tokens,
        momentum_delta_rule,
        state=lambda d: [d.state(2, d.H, d.K, d.V)],
        call=call_momentum,
        gates=("log_alpha", "log_mu"),
        lacks=ON_A_CPU,
    ),
    Case(
        "ttt",
        ("chunk_ttt_linear", "fused_chunk_ttt_linear"),
        lambda d: square_tokens(d, eta=0.05),
        ttt,
        state=lambda d: [d.state(d.H, d.K, d.K), d.state(d.H, 1, d.K)],
        shared=norm_parameters,
        call=call_ttt,
        split_at=2 * BLOCK,  # each call starts a block
        lacks=ON_A_CPU,
    ),
    Case(
        "titans",
        ("chunk_titans_linear",),
        lambda d: square_tokens(d, theta=0.05, alpha=0.02, eta=1),
        titans,
        state=lambda d: [d.state(d.H, d.K, d.K)],
        shared=norm_parameters,
        call=call_titans,
        lacks=ON_A_CPU | {"packing": "it has no `cu_seqlens`", "state": "its state leaves out the momentum"},
    ),
]
_MOMENTUM = (
    "q, k, v, log_alpha, log_mu, p=None, beta=None, eta=None, scale=None, initial_state=None, "
    "output_final_state=False, cu_seqlens=None, use_qk_l2norm_in_kernel=True, use_p_times_alpha=True, chunk_size=64"
)
_REF = "scale=None, initial_S=None, initial_M=None, output_final_state=False"
SIGNATURES = {
    "chunk_momentum_delta_rule": _MOMENTUM,
    "chunk_momentum_delta_rule_ref": f"q, k, v, p, log_alpha, log_mu, beta, eta, {_REF}, chunk_size=64",
    "recurrent_momentum_delta_rule_ref": f"q, k, v, log_alpha, log_mu, p, beta=None, eta=None, {_REF}",
    "chunk_titans_linear": "q, k, v, w, b, theta, alpha, eta, eps, chunk_size, initial_state, output_final_state",
    "chunk_ttt_linear": (
        "q, k, v, w, b, eta, scale=None, eps=1e-06, chunk_size=16, initial_state=None, initial_state_bias=None, "
        "output_final_state=False, cu_seqlens=None, cu_seqlens_cpu=None"
    ),
}
