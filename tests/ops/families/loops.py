"""The references that the cases share. Tensors are dense and float64."""

import torch


def steps(*tensors):
    return zip(*(x.unbind(1) for x in tensors), strict=True)


def outer(a, b):
    return a[..., :, None] * b[..., None, :]


def read(matrix, x):
    return (matrix * x[..., None]).sum(-2)


def zeros(like, *shape):
    return like.new_zeros(like.shape[0], like.shape[2], *shape)


def recur(state, q, k, v, g=None, beta=None, scale=None):
    """Additive, or with `beta` the delta rule. g is per head or per key channel."""
    matrix = state[0] if state else zeros(v, k.shape[3], v.shape[3])
    g = torch.zeros_like(k) if g is None else g if g.dim() == 4 else g[..., None]
    outputs = []
    for t, (q_t, k_t, v_t, g_t) in enumerate(steps(q, k, v, g)):
        matrix = g_t.exp()[..., None] * matrix
        matrix = matrix + outer(k_t, v_t if beta is None else beta[:, t, :, None] * (v_t - read(matrix, k_t)))
        outputs.append(read(matrix, q_t) * (q.shape[3] ** -0.5 if scale is None else scale))
    return torch.stack(outputs, 1), [matrix]


def running_softmax(logits, z):
    """The weights, the log decays and the last z. A first z of None stands for -inf."""
    z, weights, decays = None if z is None else z[:, 0], [], []
    for (x,) in steps(logits):
        before, z = z, x if z is None else torch.logaddexp(z, x)
        weights.append((x - z).exp())
        decays.append(torch.zeros_like(z) if before is None else before - z)
    return torch.stack(weights, 1), torch.stack(decays, 1), z[:, None]
