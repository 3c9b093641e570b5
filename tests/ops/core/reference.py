"""The recurrences token by token in float64, and a way to compare any form with it."""

from itertools import pairwise

import torch
import torch.nn.functional as F


def token_loop(
    q,
    k,
    v,
    g=None,
    beta=None,
    gk=None,
    gv=None,
    scale=None,
    initial_state=None,
    cu_seqlens=None,
    use_qk_l2norm_in_kernel=False,
    use_gate_in_kernel=False,
    A_log=None,
    dt_bias=None,
    lower_bound=None,
    use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False,
    state_v_first=False,
    reverse=False,
    output_final_state=True,
    erase=True,
    probe=None,
    direction=None,
    probe_first=False,
):
    batch, length, heads, value_size = v.shape
    key_size = q.shape[-1]
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    sides = (q, k, k if probe is None else probe, k if direction is None else direction)
    q, k, p, b = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in sides)
    q = q * (key_size**-0.5 if scale is None else scale)
    g = g[..., None] if g is not None and g.dim() == 3 else g
    if use_gate_in_kernel:
        x = g + (0 if dt_bias is None else dt_bias.view(heads, -1))
        rate = 1 if A_log is None else A_log.exp()[:, None]
        g = -rate * F.softplus(x) if lower_bound is None else lower_bound * torch.sigmoid(rate * x)
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid() * (2 if allow_neg_eigval else 1)
    beta = torch.ones_like(v) if beta is None else beta if beta.dim() == 4 else beta[..., None]
    key_decay = (0 if g is None else g) + (torch.zeros_like(k) if gk is None else gk)
    value_decay = torch.zeros_like(v) if gv is None else gv
    tensors = (q, k, p, b, v, beta, key_decay.exp(), value_decay.exp())
    per_token = list(zip(*(x.unbind(1) for x in tensors), strict=True))

    spans = [(0, length)] if cu_seqlens is None else list(pairwise(cu_seqlens.tolist()))
    if initial_state is None:
        states = v.new_zeros(batch * len(spans), heads, key_size, value_size)
    else:
        states = initial_state.mT if state_v_first else initial_state
    outputs, finals = [v.new_zeros(batch, heads, value_size)] * length, []
    for (start, end), state in zip(spans, states.split(batch), strict=True):
        for t in reversed(range(start, end)) if reverse else range(start, end):
            q_t, k_t, p_t, b_t, v_t, beta_t, keep_rows, keep_columns = per_token[t]
            decayed = state * keep_rows[..., None] * keep_columns[..., None, :]
            read = (p_t[..., None] * (state if probe_first else decayed)).sum(-2)
            error = v_t - read if erase and direction is None else v_t
            state = decayed + k_t[..., None] * (beta_t * error)[..., None, :]
            if direction is not None:
                state = state + b_t[..., None] * read[..., None, :]
            outputs[t] = (q_t[..., None] * state).sum(-2)
        finals.append(state.mT if state_v_first else state)
    return torch.stack(outputs, 1), torch.cat(finals)


def results(function, arguments, dtype=None, through_state=True):
    """The output, the final state and the gradient of each floating-point argument, by name."""
    floats = {name: x for name, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()}
    leaves = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in floats.items()}
    o, state = function(**(arguments | leaves), output_final_state=True)
    generator = torch.Generator().manual_seed(1)
    # Both precisions get the very same upstream gradients.
    weights = [torch.randn(x.shape, generator=generator).to(arguments["v"].dtype).to(x) for x in (o, state)]
    used = 2 if through_state else 1
    gradients = torch.autograd.grad((o, state)[:used], list(leaves.values()), weights[:used])
    return {"o": o, "state": state} | {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}


def expected(arguments, through_state=True, reference=token_loop):
    return results(reference, arguments, torch.float64, through_state)
