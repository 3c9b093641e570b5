"""Another process on the GPU preempts a kernel midway. That must change no bit."""

import subprocess
import sys

import pytest
import torch

from fla.ops import chunk_gated_delta_rule

BUSY = """
import torch
x = torch.randn(2048, 2048, device="cuda")
print((x @ x).sum().item(), flush=True)
while True:
    (x @ x).sum().item()
"""


@pytest.fixture
def busy_gpu():
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            yield
        finally:
            other.kill()


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("heads", [16, 8], ids=["ungrouped", "grouped"])
def test_gradients_keep_their_bits(busy_gpu, heads):
    """The kernels here run for longer than a time slice."""

    def draw(*shape):
        return torch.randn(256, 512, *shape, device="cuda", dtype=torch.bfloat16)

    inputs = [draw(heads, 128), draw(heads, 128), draw(16, 128), -0.1 * draw(16).float().abs(), draw(16).sigmoid()]
    inputs = [x.requires_grad_() for x in inputs]

    def gradients():
        return torch.autograd.grad(chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0], inputs, inputs[2])

    first = gradients()
    for _ in range(200):
        assert all(map(torch.equal, first, gradients()))
