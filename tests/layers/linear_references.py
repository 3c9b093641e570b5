"""The linear-attention layers written out token by token. Each maps a layer and x [T, D] to the input of `o_proj`."""

import torch
import torch.nn.functional as F
from torch import sigmoid
from torch.nn.functional import logsigmoid, silu


def same(x):
    return x


ACTIVATIONS = {None: same, "identity": same, "relu": F.relu, "swish": silu, "silu": silu, "sigmoid": sigmoid}
ACTIVATIONS["elu"] = lambda x: F.elu(x) + 1


def heads(x, count):
    return x.unflatten(-1, (count, -1))


def widened(count, *tensors):
    return [x[:, torch.arange(count) * x.shape[1] // count] for x in tensors]


def unit(x):
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def rms(norm, x, eps=1e-5):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (1 if norm.weight is None else norm.weight)


def mamba(z, A_log, dt_bias):
    return -A_log.exp() * F.softplus(z + dt_bias)


def convolve(conv, x):
    return F.conv1d(F.pad(x.T, (conv.weight.shape[2] - 1, 0)), conv.weight, conv.bias, groups=x.shape[1]).T


def front(m, x, name, count, with_conv=silu, without=same):
    y = getattr(m, f"{name}_proj")(x)
    return heads(with_conv(convolve(getattr(m, f"{name}_conv1d"), y)) if m.use_short_conv else without(y), count)


def fronts(m, x, counts, with_conv=silu, without=same):
    return [front(m, x, name, count, with_conv, without) for name, count in zip("qkv", counts, strict=True)]


def by_ratio(m, x):
    return widened(m.num_heads, *fronts(m, x, (m.num_heads, m.num_kv_heads, m.num_kv_heads)))


def by_head(m, x):
    return widened(m.num_v_heads, *fronts(m, x, (m.num_heads, m.num_heads, m.num_v_heads), silu, silu))


def rotary(x, base=10000):
    half = x.shape[2] // 2
    angle = torch.arange(len(x))[:, None, None] * base ** (-torch.arange(half).double() / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angle), angle)
    return torch.cat([turned.real, turned.imag], -1)


def features(name, module, z):
    if name == "dpfp":
        u = torch.cat([z.relu(), (-z).relu()], -1)
        return torch.cat([u * u[..., (torch.arange(u.shape[-1]) - j) % u.shape[-1]] for j in (1, 2, 3, 4)], -1)
    if name == "hedgehog":
        return torch.cat([2 * module.layer(z), -2 * module.layer(z)], -1).softmax(-1)
    return module.layer(z).relu() if name == "t2r" else ACTIVATIONS[name](z)


def recur(q, k, v, g=None, probe=None):
    """S <- Diag(exp g) S + k (v - S^T probe)^T, read with q / sqrt(K)."""
    state, rows = q.new_zeros(*q.shape[1:], v.shape[2]), []
    for t in range(len(q)):
        written = v[t] if probe is None else v[t] - (state * probe[t, ..., None]).sum(1)
        state = state if g is None else state * g[t].exp().view(q.shape[1], -1, 1)
        state = state + k[t, ..., None] * written[:, None]
        rows.append((state * q[t, ..., None]).sum(1))
    return torch.stack(rows) * q.shape[2] ** -0.5


def delta(q, k, v, g, beta, key=None):
    """Decays, then erases along k and writes along `key`."""
    beta = beta[..., None]
    return recur(q, k if key is None else key, beta * v, g, beta * k * g.exp().view(*k.shape[:2], -1))


def slots(q, k, v, s, g, scale):
    keys, values, rows = 0, 0, []
    for t in range(len(q)):
        keys, values = (
            g[t, ..., None].exp() * old + s[t, ..., None] * new[t, :, None] for old, new in ((keys, k), (values, v))
        )
        rows.append((((keys * q[t, :, None]).sum(2) * scale).softmax(1)[..., None] * values).sum(1))
    return torch.stack(rows)


def delta_output(m, o, x, activation=silu):
    return rms(m.o_norm, o) * (activation(m.g_proj(x)).view_as(o) if hasattr(m, "g_proj") else 1)


def strength(m, x):
    return sigmoid(m.b_proj(x)) * (2 if m.allow_neg_eigval else 1)


def linear_attn(m, x):
    q, k, v = by_ratio(m, x)
    q, k = (
        features(m.feature_map, m.feature_map_q, q),
        features(m.feature_map, getattr(m, "feature_map_k", m.feature_map_q), k),
    )
    q, k = (z / (z.sum(-1, keepdim=True) + 1e-4) if on else z for z, on in ((q, m.norm_q), (k, m.norm_k)))
    o = recur(q, k, v) / (recur(q, k, torch.ones_like(v)) + 1e-10 if m.do_feature_map_norm else 1)
    return o if m.output_norm == "identity" else rms(m.norm, o)


def decaying(m, x, g, turn=same):
    table = ACTIVATIONS | {"gelu": lambda z: F.gelu(z, approximate="tanh" if turn is same else "none")}
    q, k, v = by_ratio(m, x)
    o = recur(turn(table[m.feature_map](q)), turn(table[m.feature_map](k)), v, g)
    o = rms(m.g_norm_swish_gate if m.gate_fn == "swish" and m.fuse_norm and m.use_output_gate else m.g_norm, o)
    return o * table[m.gate_fn](m.g_proj(x)).view_as(o) if m.use_output_gate else o


def gla(m, x):
    g = (logsigmoid(m.gk_proj(x)) / m.gate_logit_normalizer).clamp_min(m.clamp_min or -torch.inf)
    return decaying(m, x, *widened(m.num_heads, heads(g, m.num_kv_heads)))


def simple_gla(m, x):
    return decaying(m, x, logsigmoid(m.gk_proj(x)) / m.gate_logit_normalizer)


def retention(m, x):
    return decaying(m, x, (1 - 2 ** (-5 - torch.arange(m.num_heads).double())).log().expand(len(x), -1), rotary)


def hgrn(m, x, lower_bound=0):
    floor, width = 0 if m.layer_idx == 0 else lower_bound, m.o_proj.in_features
    i, f = front(m, x, "i", width, same), front(m, x, "f", 1, same)
    kept = (floor + (1 - floor) * sigmoid(f)).mT
    o = recur(torch.ones_like(i), 1 - kept, silu(i), kept.log())
    return rms(m.g_norm, o.flatten(1)) * silu(m.g_proj(x))


def hgrn2(m, x, lower_bound=0):
    q, f, i = (front(m, x, name, m.num_heads, same) for name in "qfi")
    kept = (lower_bound + (1 - lower_bound) * sigmoid(f.flatten(1))).view_as(f)
    return rms(m.g_norm, recur(silu(q), 1 - kept, i, kept.log()).flatten(1))


def running_softmax(logits):
    z = logits.logcumsumexp(0)
    return (logits - z).exp(), torch.cat([z[:1], z[:-1]]) - z


def lightnet(m, x):
    q, k, v = fronts(m, x, [m.num_heads] * 3, same)
    weights, g = running_softmax(k)
    return rms(m.g_norm, recur(silu(q), weights, v, g).flatten(1), 1e-6) * silu(m.g_proj(x))


def abc(m, x):
    q, k, v = map(silu if m.use_input_gate else same, by_ratio(m, x))
    q, k = map(rotary if m.use_rope else same, (q, k))
    logits = heads(m.s_proj(x), m.num_heads).clamp(m.clamp_min, m.clamp_max)
    o = slots(q, k, v, *running_softmax(logits), q.shape[2] ** -0.5)
    return (rms(m.g_norm, o) if m.use_norm else o) * (silu(m.g_proj(x)).view_as(o) if m.use_output_gate else 1)


def slot_inputs(m, x):
    q, k, v = by_ratio(m, x)
    return m.feature_map.layer(q).relu(), m.feature_map.layer(k).relu(), v  # the cases use "t2r"


def gsa(m, x):
    q, k, v = slot_inputs(m, x)
    (g,) = widened(m.num_heads, heads(logsigmoid(m.f_proj(x)), m.num_kv_heads) / m.gate_logit_normalizer)
    return rms(m.g_norm, silu(slots(q, k, silu(v), 1 - g.exp(), g, m.scale or q.shape[2] ** -0.5)).flatten(1))


def raven(m, x):
    (q, k, v), act = slot_inputs(m, x), ACTIVATIONS[m.gate_fn]
    q, k = (rotary(z, m.rope_theta) if m.use_rope else z for z in (rms(m.q_norm, q), rms(m.k_norm, k)))
    gla = m.decay_type == "GLA"
    f = logsigmoid(m.f_proj(x)) / m.gate_logit_normalizer if gla else mamba(m.a_proj(x), m.A_log, m.dt_bias)
    r = heads(m.r_proj[2](F.gelu(m.r_proj[0](x))) if m.router_type == "mlp" else m.r_proj(x), m.num_kv_heads)
    p = sigmoid(r) if m.router_score == "sigmoid" else r.softmax(-1)
    w = p * ((p + getattr(m, "r_bias", 0)).argsort(descending=True).argsort() < m.topk)
    w = w / (w.sum(-1, keepdim=True) + 1e-9) if m.router_score == "sigmoid" else w
    (g,) = widened(m.num_heads, heads(f, m.num_kv_heads) * w)
    o = act(slots(q, k, act(v), 1 - g.exp(), g, m.scale))
    return rms(m.o_norm, o) * act(m.o_gate_proj(x)).view_as(o) if m.use_output_gate else rms(m.g_norm, o.flatten(1))


def polynomial(m, x, prepare, weigh, eps):
    q, k, v = fronts(m, x, [m.num_heads] * 3)
    weights = weigh(torch.einsum("thk,shk->hts", prepare(q), prepare(k)) * m.feature_dim**-0.5)
    weights = weights.tril() if m.causal else weights
    return torch.einsum("hts,shv->thv", weights / (weights.sum(2, keepdim=True) + eps), v)


def based(m, x):
    eps = (1e-6 if m.mode == "parallel" else 1e-10) if m.causal else m.eps
    return polynomial(m, x, same, lambda c: 1 + c + c * c / 2, eps)


def rebased(m, x):
    def prepare(z):
        z = (z - z.mean(-1, True)) / (z.var(-1, correction=0, keepdim=True) + 1e-5).sqrt() if m.normalize else z
        return z * (m.feature_map.gamma if m.use_gamma else 1) + (m.feature_map.beta if m.use_beta else 0)

    return polynomial(m, x, prepare, torch.square, m.eps if m.mode == "parallel" else 1e-10)


def delta_inputs(m, x, value_heads):
    q, k = (ACTIVATIONS[m.qk_activation](front(m, x, name, m.num_heads, same)) for name in "qk")
    q, k = (z / z.abs().sum(-1, True).clamp_min(1e-6) if m.qk_norm == "sum" else z for z in (q, k))
    beta = (sigmoid(m.b_proj(x)) if m.use_beta else x.new_ones(len(x), value_heads)) * (1 + m.allow_neg_eigval)
    return q, k, front(m, x, "v", value_heads, silu, silu), beta, unit if m.qk_norm == "l2" else same


def delta_net(m, x):
    q, k, v, beta, norm = delta_inputs(m, x, m.num_heads)
    return delta_output(m, delta(norm(q), norm(k), v, 0 * beta, beta), x)


def momentum(m, x):
    q, k, v, beta, norm = delta_inputs(m, x, m.num_v_heads)
    q = q - m.D_log.exp()[:, None] * k if m.use_output_correction else q
    q, k, A_log, Mu_log, factor = widened(
        m.num_v_heads, norm(q), norm(k), m.A_log[None], m.Mu_log[None], m.log_factor[None]
    )
    eta = 1 + torch.tanh(m.e_proj(x) / (x.shape[1] / m.tau_factor) ** 0.5)
    rho = eta * factor.exp()
    alpha = mamba(m.a_proj(x), A_log, m.dt_bias).exp() / (1 + rho**2)
    mu = mamba(m.m_proj(x), Mu_log, m.mu_bias).clamp_min(m.min_log_mu or -torch.inf).exp()
    eta, alpha, mu, beta = (z[..., None, None] for z in (eta, alpha, mu, beta * rho**2 / (1 + rho**2)))
    state, speed, rows = 0, 0, []
    for t in range(len(x)):
        error = v[t, :, None] - (state * k[t, ..., None] * (alpha[t] if m.use_p_times_alpha else 1)).sum(1, True)
        speed = mu[t] * speed - eta[t] * k[t, ..., None] * error
        state = alpha[t] * state - beta[t] * speed
        rows.append((state * q[t, ..., None]).sum(1) * q.shape[2] ** -0.5)
    return delta_output(m, torch.stack(rows), x)


def deltaproduct(m, x):
    n, count = m.num_householder, m.num_v_heads
    q, k, v = fronts(m, x, (m.num_heads, n * m.num_heads, n * count), silu, silu)
    k, v, beta = (z.unflatten(1, (n, -1)).flatten(0, 1) for z in (k, v, strength(m, x)))
    g = torch.zeros_like(beta)
    g[::n] = mamba(m.a_proj(x), m.A_log, m.dt_bias)
    o = delta(*widened(count, unit(q).repeat_interleave(n, 0), unit(k)), v, g, beta)
    return delta_output(m, o[n - 1 :: n], x)


def channel_decay(m, x):
    z, rate = heads(m.f_proj(x) + m.dt_bias, len(m.A_log)), m.A_log.exp()[:, None]
    return m.lower_bound * sigmoid(rate * z) if getattr(m, "lower_bound", None) else -rate * F.softplus(z)


def kda(m, x):
    q, k, v = by_head(m, x)
    return delta_output(m, delta(unit(q), unit(k), v, channel_decay(m, x), strength(m, x)), x, sigmoid)


def gdn2(m, x):
    q, k, v = by_head(m, x)
    g, b = widened(m.num_v_heads, channel_decay(m, x), heads(strength(m, x), m.num_heads))
    o = recur(unit(q), unit(k), sigmoid(m.w_proj(x)).view_as(v) * v, g, g.exp() * b * unit(k))
    return delta_output(m, o, x, sigmoid)


def comba(m, x):
    (q, k, v), beta = by_head(m, x), sigmoid(m.b_proj(x))[..., None]
    p = k * sigmoid(*widened(m.num_v_heads, m.decay[None, :, None])) if m.use_inner_decay else k
    q = q - p * widened(m.num_v_heads, m.D[None, :, None])[0] if m.use_output_correction else q
    o = recur(unit(q), unit(k), beta * v, mamba(m.a_proj(x), m.A_log, m.dt_bias), beta * unit(p))
    return delta_output(m, o, x, sigmoid)


def preconditioned(m, x, g, decay_proj):
    q, k, v = by_head(m, x)
    gates = (mamba(decay_proj(x), m.A_log_atk, m.dt_bias_atk), sigmoid(m.b_atk_proj(x)), m.log_atk_scale[None])
    g_atk, beta_atk, centre, beta = widened(m.num_v_heads, *gates, strength(m, x))
    one, k = torch.ones_like(k[..., :1]), unit(k)
    rho = (recur(one, one, beta_atk[..., None] * k * k, g_atk) + m.squash_eps).log() - centre[..., None]
    return delta(unit(q), k, v, g, beta, k * m.squash_x ** (-rho / (1 + rho.abs())))


def precond_gated_deltanet(m, x):
    return delta_output(m, preconditioned(m, x, mamba(m.a_proj(x), m.A_log, m.dt_bias), m.a_atk_proj), x)


def precond_kda(m, x):
    return delta_output(m, preconditioned(m, x, channel_decay(m, x), m.a_proj), x, sigmoid)


def mom(m, x):
    def memory(x, e):
        own = e is not None and not m.single_kv_proj
        k, v, a, b = (getattr(m, f"{n}_proj")[e](x) if own else getattr(m, f"shared_{n}")(x) for n in "kvab")
        pairs = ((m.q_conv1d, m.q_proj(x)), (m.k_conv1d, k), (m.v_conv1d, v))
        q, k, v = (heads(silu(convolve(*pair)), m.num_heads) for pair in pairs)
        return delta(unit(q), unit(k), v, mamba(a, m.A_log, m.dt_bias), sigmoid(b))

    p = m.gate(x).softmax(-1)
    p = p * (p.argsort(descending=True).argsort() < m.topk)
    o = memory(x, None) if m.shared_mem else x.new_zeros(len(x), m.num_heads, m.head_v_dim)
    for e, weights in enumerate((p / p.sum(1, True)).T):
        if (mine := weights > 0).any():
            o[mine] += weights[mine, None, None] * memory(x[mine], e)
    return delta_output(m, o, x)


def iso_kdn(m, x):
    (q, k, v), g = by_head(m, x), channel_decay(m, x)
    omega, r = m.omega_min + F.softplus(m.omega_proj(x) + m.omega_bias), m.r_min + F.softplus(m.r_proj(x) + m.r_bias)
    precision, betas = 0.1 + F.softplus(m.initial_precision_param), []
    for t in range(len(x)):
        z = (2 * g[t]).exp().mean(-1) / precision + omega[t]
        precision = 1 / z + (m.info_scale or m.head_dim) / m.head_dim / r[t]
        betas.append(z / (r[t] + z))
    return delta_output(m, delta(unit(q), unit(k), v, g, torch.stack(betas)), x, sigmoid)


def gka(m, x):
    """With an exact solve."""
    q, k = unit(front(m, x, "q", m.num_heads)), unit(front(m, x, "k", m.num_kv_heads))
    v = silu(convolve(m.v_conv1d, m.v_proj(x))) if m.use_v_conv else m.v_proj(x)
    q, k, v = widened(m.num_v_heads, q, k, v.view(len(x), -1, m.head_v_dim))
    beta = sigmoid(m.b_proj(x))[..., None] + 1e-6 if m.use_beta_gate else 1
    g = mamba(m.a_proj(x), m.A_log, m.dt_bias) if m.use_forgetting_gate else x.new_zeros(q.shape[:2])
    k, v, keys, solutions = beta * k, beta * v, 0, []
    for t in range(len(x)):
        keys = (g[t, :, None, None].exp() if m.use_forgetting_gate_kk else 1) * keys + k[t, :, :, None] * k[t, :, None]
        ridge = m.ridge_ratio * torch.linalg.matrix_norm(keys, keepdim=True) * torch.eye(m.head_dim)
        solutions.append(torch.linalg.solve(keys + ridge, q[t]))
    alpha = sigmoid(m.alpha_proj(x))[..., None] if m.use_alpha_connection else 1
    o = recur(q + alpha * (torch.stack(solutions) - q), k, v, g)
    return delta_output(m, o * (1 if m.gla_rescale else m.head_dim**0.5), x)


def gsa2(m, x):
    q, k, v = fronts(m, x, (m.num_heads, m.num_heads, m.num_v_heads), silu, silu)
    q, k = unit(q) if m.use_oja_q_l2norm else q, unit(k) if m.use_oja_k_l2norm else k
    w = m.w_up(m.w_down(x))
    w = m.w_scale * heads(silu(convolve(m.w_conv1d, w)) if m.use_w_conv else w, m.num_heads)
    w = w / (w.norm(dim=-1, keepdim=True) + m.w_l2norm_eps) if m.use_w_l2norm else w
    w = w.clamp(-m.w_clip, m.w_clip) if m.w_clip else w
    z, rate = (m.oja_gv_proj(x) + m.dt1_bias).view_as(w), m.A1_log.exp()[:, None]
    g = -m.oja_lower_bound * sigmoid(rate * z)
    b, c, state, rows = sigmoid(m.oja_b_proj(x)).view_as(w), sigmoid(m.oja_c_proj(x)).view_as(k), 0, []
    for t in range(len(x)):
        state = state * g[t, :, None].exp()
        state = state + (c[t] * k[t] - (state * (b[t] * w[t])[:, None]).sum(2))[..., None] * w[t, :, None]
        rows.append((state * q[t, ..., None]).sum(1) * (m.oja_scale or m.head_dim**-0.5))
    u = {"silu": silu, "softmax": lambda u: u.softmax(-1)}.get(m.oja_out_act, same)(torch.stack(rows))
    q, k = widened(m.num_v_heads, *((m.gdn_q_proj(u), m.gdn_k_proj(w)) if hasattr(m, "gdn_q_proj") else (u, w)))
    q, k = (unit(q), unit(k)) if m.use_gdn_qk_l2norm_in_kernel else (q, k)
    g = mamba(m.gdn_g_proj(x).view_as(k), m.A2_log[:, None], m.dt2_bias.view(k.shape[1:]))
    o = recur(q, k, sigmoid(m.gdn_w_proj(x)).view_as(v) * v, g, g.exp() * sigmoid(m.gdn_b_proj(x)).view_as(k) * k)
    return delta_output(m, o * (m.gdn_scale * k.shape[2] ** 0.5 if m.gdn_scale else 1), x, sigmoid)
