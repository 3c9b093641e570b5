"""Softmax attention on a GPU, in bfloat16: `python -m benchmarks.attention`.

Decoding is given as a share of copy bandwidth. Training is timed against SDPA and PyTorch's variable-length attention.
Sparse attention is timed at two lengths, apart from the choice of its blocks. Three variants are timed in decoding.
"""

from collections.abc import Callable
from itertools import accumulate, product

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.meters import copy_bandwidth, describe, gpu_ms, graph_ms
from fla.ops.forgetting_attn import forgetting_attention
from fla.ops.path_attn import path_attention
from fla.ops.softmax import sparse, triton_backend
from fla.ops.softmax.attention import attention
from fla.ops.softmax.kv import DenseKV, KVView, Mask, PackedKV, PagedKV
from fla.ops.softmax.sdpa import fused
from fla.ops.wall_attn import wall_attention

PAGE_SIZE = 64
HEADS = [(8, 2, 256), (32, 8, 128), (16, 16, 64)]  # query heads, KV heads, width
HISTORIES = {"1 x 33,000": [33000], "64 x 5,000": [5000] * 64, "33,000 + 63 x 200": [33000] + [200] * 63}
DOCUMENTS = [3000, 120, 900, 5200, 40, 1500, 2600, 700, 324, 2000]  # 16,384 tokens
LAYOUTS = ("dense", "packed", "window")
WINDOW = 1024
SPARSE = {"nsa": (1, 64, 16), "moba": (16, 256, 4)}  # KV heads, and a block's size and count, as in `softmax.py`
SPARSE_LENGTHS = (4096, 40960)
VARIANTS = ("forgetting", "wall", "path")
VARIANT_HISTORIES = {"1 x 32,768": (1, 32768), "64 x 2,048": (64, 2048)}
_LAYERS = 4  # each with its own pool, so that no call finds its keys in the L2 cache


def draw(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def decode_inputs(lengths: list[int], heads: int, kv_heads: int, width: int) -> tuple[Tensor, list[PagedKV]]:
    """One query for each sequence, and each layer's pool with its pages in a random order."""
    counts = [-(-length // PAGE_SIZE) for length in lengths]
    pages = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).cuda()
    shape, on_gpu = (sum(counts), PAGE_SIZE, kv_heads, width), torch.tensor(lengths).to(table)
    pools = [PagedKV(draw(*shape), draw(*shape), table, on_gpu) for _ in range(_LAYERS)]
    return draw(len(lengths), 1, heads, width), pools


def time_decode(q: Tensor, pools: list[PagedKV]) -> tuple[float, float]:
    """The milliseconds of one call, and the bytes of keys and values that it reads in each."""
    ms = graph_ms(lambda: [attention(q, kv, Mask()) for kv in pools]) / len(pools)
    return ms, 2 * int(pools[0].lengths.sum()) * pools[0].keys[0, 0].nbytes / ms


def training_inputs(heads: int, kv_heads: int, width: int) -> list[Tensor]:
    return [draw(2, sum(DOCUMENTS) // 2, count, width).requires_grad_() for count in (heads, kv_heads, kv_heads)]


def torch_varlen(q: Tensor, kv: PackedKV, window: int | None) -> Tensor:
    """Causal attention on FlashAttention 2, as it is built into PyTorch."""
    from torch.nn.attention.varlen import varlen_attn

    tokens, heads = q.shape[1:3]
    k, v = (x[0].repeat_interleave(heads // x.shape[2], 1) for x in (kv.keys, kv.values))
    reach = (-1 if window is None else window - 1, 0)
    return varlen_attn(q[0], k, v, kv.cu_seqlens, kv.cu_seqlens, tokens, tokens, window_size=reach)  # type: ignore[return-value]


def training_calls(layout: str, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Callable[[], Tensor]]:
    """Each back end's forward pass."""
    lengths = DOCUMENTS if layout == "packed" else [q.shape[1]] * len(q)
    cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cuda")
    mask, scale = Mask(window=WINDOW if layout == "window" else None), q.shape[3] ** -0.5
    joined, keys, values = (x.flatten(0, 1)[None] for x in (q, k, v))
    packed = PackedKV(keys, values, cu_seqlens)
    queries, kv = (joined, packed) if layout == "packed" else (q, DenseKV(k, v))
    calls = {"Triton": lambda: triton_backend.attend(queries, kv, mask, scale, None, None, None)}
    if torch.__version__ >= "2.11":  # the first whose variable-length attention takes a window
        calls["varlen"] = lambda: torch_varlen(joined, packed, mask.window)
    if layout == "dense":
        calls["SDPA"] = lambda: fused(q, k, v, causal=True)
    return calls


def time_training(forward: Callable[[], Tensor], inputs: list[Tensor]) -> tuple[float, float]:
    """The milliseconds of the forward pass, and of both passes."""
    do = torch.randn_like(forward())

    def both() -> None:
        torch.autograd.grad(forward(), inputs, do)

    both()
    return gpu_ms(forward, wall=0.5), gpu_ms(both, wall=1)


def time_sparse(name: str, length: int) -> tuple[float, float, float]:
    """The milliseconds of attention to the chosen blocks, forward and with backward, and of choosing them."""
    kv_heads, size, count = SPARSE[name]
    inputs = q, k, v = [draw(2, length, heads, 64).requires_grad_() for heads in (16, kv_heads, kv_heads)]
    view, scale = KVView(DenseKV(k, v)), 64**-0.5

    def choose() -> Tensor:
        means = sparse.block_means(k.detach(), view.kv, size)
        return sparse.choose_blocks(q, view, means, size, count, scale if name == "nsa" else None)

    choice = choose()
    return *time_training(lambda: sparse.attend_to_blocks(q, view, choice, size, scale), inputs), gpu_ms(choose, wall=1)


def variant_step(name: str, sequences: int, length: int) -> Callable[[], Tensor]:
    """One query for each sequence, with 16 heads of 64. Gates and reflections are float32, as the layers cache them."""
    shape = (sequences * length // PAGE_SIZE, PAGE_SIZE, 16, 64)
    table = torch.randperm(shape[0], dtype=torch.int32, device="cuda").view(sequences, -1)
    q, noise = draw(sequences, 1, *shape[2:]), draw(*shape).float()
    kv = PagedKV(draw(*shape), draw(*shape), table, table.new_full((sequences,), length))
    if name == "path":
        view = KVView(kv, (F.normalize(noise, dim=-1), 2 * noise[..., 0].sigmoid(), None))
        return lambda: path_attention(q, view)
    gates = F.logsigmoid(noise + 8)
    view = KVView(kv, (gates, None) if name == "wall" else (gates[..., 0].contiguous(),))
    return lambda: (wall_attention if name == "wall" else forgetting_attention)(q, view)


def main() -> None:
    bandwidth = copy_bandwidth()
    print(f"{describe('cuda')}; a copy moves {bandwidth / 1e6:.0f} GB/s")
    for heads in HEADS:
        print("\n{} query heads, {} KV heads of {}".format(*heads))
        for name, lengths in HISTORIES.items():
            ms, rate = time_decode(*decode_inputs(lengths, *heads))
            print(f"  decode {name:18} {1e3 * ms:7.1f} us, {rate / bandwidth:.0%} of copy bandwidth")
        inputs = training_inputs(*heads)
        for layout in LAYOUTS:
            for name, call in training_calls(layout, *inputs).items():
                forward, both = time_training(call, inputs)
                print(f"  {layout:6} {name:18} {forward:7.2f} ms forward, {both:6.2f} ms with backward")
    print("\n2 sequences, 16 query heads of 64")
    for name, length in product(SPARSE, SPARSE_LENGTHS):
        forward, both, choice = time_sparse(name, length)
        print(f"  {name:4} {length:6} tokens {forward:6.2f} ms forward, {both:6.2f} with backward, {choice:.2f} choice")
    print("\n16 heads of 64")
    for name, (history, sizes) in product(VARIANTS, VARIANT_HISTORIES.items()):
        print(f"  decode {name:10} {history} {graph_ms(variant_step(name, *sizes)):6.3f} ms")


if __name__ == "__main__":
    main()
