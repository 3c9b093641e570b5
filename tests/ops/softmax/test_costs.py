"""Training on the kernels takes one launch, never waits for the host, and needs memory linear in the tokens."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

from benchmarks.meters import peak_mib
from fla import ops
from fla.layers import Attention
from fla.models.utils import Cache
from fla.ops.softmax.attention import attention
from fla.ops.softmax.kv import DenseKV, Mask, PackedKV
from tests.support.compare import HALF


def padded(q, k, cu_seqlens):
    return attention(q, DenseKV(k, k, cu_seqlens[1:2]), Mask())


# Each takes q [1, T, 4, 64], k [1, T, 2, 64] and `cu_seqlens`.
DENSE = {
    "packed": lambda q, k, cu_seqlens: attention(q, PackedKV(k, k, cu_seqlens), Mask()),
    "padded": padded,
    "windowed": lambda q, k, cu_seqlens: attention(q, PackedKV(k, k, cu_seqlens), Mask(window=16)),
}
SPARSE = {
    "nsa": lambda q, k, cu_seqlens: ops.parallel_nsa(q, k, k, q[..., 0], block_counts=4, cu_seqlens=cu_seqlens),
    "moba": lambda q, k, cu_seqlens: ops.parallel_moba(q, k, k, cu_seqlens, None, 64, 2),
    "dsa": lambda q, k, cu_seqlens: ops.naive_dsa(q, k, k, q, k[:, :, 0], topk=64, cu_seqlens=cu_seqlens),
}


def log_gates(x):
    return -x.abs() / 64


def path(q, k, cu_seqlens):
    return ops.parallel_path_attn(q, k, k, F.normalize(k.float(), dim=-1), k[..., 0].sigmoid(), cu_seqlens=cu_seqlens)[
        0
    ]


VARIANTS = {
    "forgetting": lambda q, k, cu_seqlens: ops.parallel_forgetting_attn(
        q, k, k, log_gates(q[..., 0]), cu_seqlens=cu_seqlens
    ),
    "wall": lambda q, k, cu_seqlens: ops.parallel_wall_attn(q, k, k, log_gates(q), cu_seqlens=cu_seqlens),
    "parallax": lambda q, k, cu_seqlens: ops.parallel_parallax(q, q / 64, k, k, cu_seqlens=cu_seqlens),
    "stick": lambda q, k, cu_seqlens: ops.parallel_stickbreaking_attn(q, k, k, cu_seqlens=cu_seqlens)[0],
    "path": path,
}


def inputs(tokens, device):
    q, k = (torch.randn(1, tokens, heads, 64).to(device, HALF).requires_grad_() for heads in (4, 2))
    return q, k, torch.tensor([0, tokens - 4, tokens - 4, tokens - 3, tokens], dtype=torch.int32, device=device)


@contextmanager
def without_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", DENSE)
def test_the_forward_pass_is_one_launch(kernel_device, name, monkeypatch):
    launched = []
    for function in ("launch", "launch_chained"):
        monkeypatch.setattr(
            f"fla.kernels.attention.forward.{function}", lambda kernel, *_, **__: launched.append(kernel)
        )
    DENSE[name](*inputs(600, kernel_device))
    assert [kernel.__name__ for kernel in launched] == ["attention_forward"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", DENSE | SPARSE)
def test_training_never_waits_repeats_its_bits_and_takes_linear_memory(name):
    def step(q, k, cu_seqlens):
        with without_waiting():
            return torch.autograd.grad((DENSE | SPARSE)[name](q, k, cu_seqlens).square().sum(), (q, k))

    short, long = inputs(8192, "cuda"), inputs(32768, "cuda")
    assert all(map(torch.equal, step(*short), step(*short)))
    assert peak_mib(lambda: step(*long)) < 4.5 * peak_mib(lambda: step(*short))


@pytest.mark.gpu
@pytest.mark.parametrize("name", VARIANTS)
def test_the_variants_never_wait(name):
    q, k, cu_seqlens = inputs(600, "cuda")
    with without_waiting():
        gradients = torch.autograd.grad(VARIANTS[name](q, k, cu_seqlens).square().sum(), (q, k))
    assert all(x.isfinite().all() and x.any() for x in gradients)


@pytest.mark.gpu
def test_deltaformer_with_a_mask_never_waits():
    q, k, _ = inputs(64, "cuda")
    mask = torch.arange(64, device="cuda")[None] >= 5
    with without_waiting():
        ops.deltaformer_attn(q, k, k, attention_mask=mask).sum().backward()
    assert q.grad[:, 5:].any() and not q.grad[:, :5].any()


@pytest.mark.gpu
def test_continuing_a_packed_cache_never_waits():
    layer, cache = Attention(256, 4, 2, window_size=16, layer_idx=0).to("cuda", HALF), Cache()
    q, _, cu_seqlens = inputs(64, "cuda")
    layer(q.flatten(2), None, cache, cu_seqlens=cu_seqlens)
    with without_waiting():
        layer(q.flatten(2), None, cache.detach(), cu_seqlens=cu_seqlens)[0].sum().backward()
    assert q.grad.isfinite().all() and q.grad.any()


@pytest.mark.gpu
@pytest.mark.parametrize("is_packed", [True, False], ids=["packed", "padded"])
def test_continuing_a_cache_takes_linear_memory(is_packed):
    layer = Attention(256, 4, 2, layer_idx=0).to("cuda", HALF)

    def step(tokens):
        (q, _, cu_seqlens), cache = inputs(tokens, "cuda"), Cache()
        for end in (tokens, 2 * tokens):
            mask = None if is_packed else torch.arange(end, device="cuda")[None] >= 5
            o = layer(q.flatten(2), mask, cache, cu_seqlens=cu_seqlens if is_packed else None)[0]
        torch.autograd.grad(o.sum(), q)

    step(8192)  # the first call also allocates cuBLAS's workspaces
    assert peak_mib(lambda: step(32768)) < 4.5 * peak_mib(lambda: step(8192))
