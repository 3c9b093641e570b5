"""The key preconditioner: its memory, and its explicit backward function."""

from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fla.ops
from benchmarks.meters import peak_mib
from tests.ops.families.case import Sample, by_reference
from tests.ops.families.support import chunked, exact, on
from tests.ops.families.table import BY_NAME
from tests.support.compare import assert_near


@pytest.mark.parametrize(
    "sizes",
    [{"length": 150, "batch": 2}, {"length": 290, "offsets": [0, 3, 3, 280]}, {"length": 40}, {"length": 2}],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
def test_atk_without_gradients(kernel_device, sizes, dtype, monkeypatch):
    """Then the tables of states lie in the output, if they fit."""
    monkeypatch.setattr("fla.kernels.families.key_preconditioner.SMALL_TABLE", 0)
    case = BY_NAME["atk"]
    sample = Sample.of(case, dtype=dtype, K=128 if kernel_device.type == "cuda" else 3, **sizes)
    with torch.no_grad():
        found, wanted = chunked(case)(on(kernel_device, sample)), chunked(case)(sample.map(torch.Tensor.double))
    for actual, expected in zip([found[0], *found[1]], [wanted[0], *wanted[1]], strict=True):
        assert_near(actual, expected, 1e-5 if dtype == torch.float32 else 5e-3)


def test_atk_traced_without_gradients_has_them(kernel_device):
    def scale(k, beta):
        return fla.ops.chunk_atk_fwd(k, beta, -beta)[0]

    k, beta = torch.randn(1, 40, 1, 3, device=kernel_device), torch.rand(1, 40, 1, device=kernel_device)
    graph = make_fx(scale)(k, beta)
    k.requires_grad_()
    assert_near(*(torch.autograd.grad(function(k, beta).sum(), k)[0] for function in (graph, scale)), 1e-6)


@pytest.mark.gpu
def test_atk_needs_little_besides_its_output():
    k, beta = (torch.rand(8, 4096, 16, *size, device="cuda", dtype=torch.bfloat16) for size in ([128], []))
    assert peak_mib(partial(fla.ops.chunk_atk_fwd, k, beta, -beta)) < 133


def test_atk_by_hand():
    case = BY_NAME["atk"]
    sample = exact(case, length=9, offsets=[0, 4, 9])
    k, beta, g, _, state = leaves = [*sample.tokens.values(), sample.shared["log_atk_scale"], *sample.state]
    o, (final,) = by_reference(case)(sample.map(torch.Tensor.requires_grad_))
    upstream = torch.randn_like(o), torch.randn_like(final)
    options = sample.shared | {"initial_A_state": state, "cu_seqlens": torch.tensor(sample.offsets)}
    with torch.no_grad():
        scaled, *workspaces = fla.ops.recompute_atk_fwd(k, beta, g, **options)
        gradients = fla.ops.chunk_atk_bwd(k, g, beta, upstream[0], *workspaces, **options, dat=upstream[1])
    torch.testing.assert_close((scaled, *gradients), (o, *torch.autograd.grad((o, final), leaves, upstream)))
    for name in ("x", "eps"):
        with pytest.raises(ValueError, match=f"`{name}` must be a positive"):
            fla.ops.chunk_atk_fwd(k, beta, g, **{name: 0})
