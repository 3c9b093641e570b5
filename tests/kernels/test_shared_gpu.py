"""Another process on the GPU preempts a kernel midway. That must change no bit."""

import subprocess
import sys

import pytest
import torch

from fla.ops import chunk_gated_delta_rule, chunk_kda, chunk_simple_gla

BUSY = """
import torch
x = torch.randn(2048, 2048, device="cuda")
print((x @ x).sum().item(), flush=True)
while True:
    (x @ x).sum().item()
"""


def delta(q, k, v, g):
    return chunk_gated_delta_rule(q, k, v, g, g.detach().exp(), use_qk_l2norm_in_kernel=True)[0]


def by_channel(q, k, v, g):
    decays = g[..., None] * torch.linspace(0, 20, q.shape[3], device=g.device)  # some chunks have a steep token
    return chunk_kda(q, k, v, decays, g.detach().exp(), use_qk_l2norm_in_kernel=True)[0]


def additive(q, k, v, g):
    return chunk_simple_gla(q, k, v, g)[0]


@pytest.fixture(scope="module")
def busy_gpu():
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            yield
        finally:
            other.kill()


@pytest.mark.gpu
@pytest.mark.huge  # so that it runs alone: its other process slows every test beside it
@pytest.mark.parametrize(
    ("op", "heads", "size"),
    [
        pytest.param(delta, 16, 128, id="delta"),
        pytest.param(delta, 8, 128, id="delta, grouped"),
        pytest.param(delta, 16, 256, id="delta, heads of 256"),
        pytest.param(by_channel, 16, 128, id="delta, by channel"),
        pytest.param(additive, 16, 128, id="additive"),
        pytest.param(additive, 8, 128, id="additive, grouped"),
    ],
)
def test_gradients_keep_their_bits(busy_gpu, op, heads, size):
    """The calls are queued without a wait, so that time slices end inside their kernels."""

    def draw(*shape):
        return torch.randn(32, 1024, *shape, device="cuda", dtype=torch.bfloat16)

    inputs = [draw(heads, size), draw(heads, size), draw(16, size), -0.1 * draw(16).float().abs()]
    inputs = [x.requires_grad_() for x in inputs]

    def gradients():
        return torch.autograd.grad(op(*inputs), inputs, inputs[2])

    first = gradients()
    changed = [(a != b).any() for _ in range(200) for a, b in zip(first, gradients(), strict=True)]
    assert not torch.stack(changed).any()
