"""The kernels around the shared passes, past 2^31 elements. They are called directly, as their ops would not fit."""

from importlib import import_module

import pytest
import torch

from fla.kernels.args import Inputs, Options


def kernels(name):
    return import_module(f"fla.kernels.families.{name}")  # only once the interpreter has been chosen


def bonus(x, gates):
    module, u = kernels("rwkv6"), torch.linspace(-1, 1, x[0, 0].numel(), device=x.device).view(x.shape[2:])
    shifted, o, *gradients = (torch.empty_like(x) for _ in range(5))
    module.shift(x, None, 1, shifted)
    module.forward(shifted, x, x, x, u, None, 0.5, o)
    module.backward(o, x, shifted, x, u, None, 0.5, *gradients, torch.empty_like(u))
    return shifted, o, *gradients


def ring(x, gates):
    module, (batch, _, heads, slots) = kernels("cyfa"), x.shape
    reader = torch.eye(slots - 1, slots, device=x.device).repeat(heads, 1, 1)
    writes, out, d_spectrum = (torch.empty_like(x) for _ in range(3))
    clock, d_clock, d_delta, d_beta = (torch.empty_like(gates) for _ in range(4))
    start, last, d_start = gates.new_zeros(3, batch, heads).unbind()
    module.clock_forward(gates, gates, start, None, slots - 1, x.dtype, writes, clock, last)
    module.read(x, clock, reader, out)
    module.differentiate(out, x, clock, reader, d_spectrum, d_clock, torch.empty_like(reader))
    module.clock_backward(x, d_clock, last, clock, gates, None, d_delta, d_beta, d_start)
    return writes, out, d_spectrum, last, d_delta, d_beta, d_start


def columns(x, gates):
    inputs = Inputs(x, x, x, x.abs().mul_(-0.01), *[None] * 5)
    return kernels("value_decay").forward(x, inputs, Options(False, 1.0, False, "given", 0.0, 0.0, True, True))


@pytest.mark.parametrize("run", [bonus, ring, columns])
@pytest.mark.parametrize(
    "shape", [(3, 20, 1), pytest.param((2049, 512, 16), marks=[pytest.mark.gpu, pytest.mark.huge])], ids=str
)
def test_the_last_row_equals_that_row_alone(kernel_device, run, shape):
    x = torch.randn(*shape, 128, dtype=torch.bfloat16, device=kernel_device)
    gates = torch.rand(shape, device=kernel_device)
    last = [found[-1:].clone() for found in run(x, gates)]
    assert all(map(torch.equal, last, run(x[-1:], gates[-1:])))
