"""Launches of the attention kernels, for `tests.support.ahead_of_time`."""

import torch

from fla.ops.softmax.attention import attention
from fla.ops.softmax.kv import DenseKV, Mask, PackedKV, PagedKV


def read_pages(tokens, heads, kv_heads, width, page_size=16, dtype=torch.bfloat16, sink=None):
    q, keys = torch.empty(2, tokens, heads, width, dtype=dtype), torch.empty(2, page_size, kv_heads, width, dtype=dtype)
    values = keys[..., :512] if width > 512 else keys.clone()
    table, lengths = torch.zeros(2, 64, dtype=torch.int32), torch.full((2,), tokens, dtype=torch.int32)
    attention(q, PagedKV(keys, values, table, lengths), Mask(), sink=sink)


def train(key_width, value_width, is_packed=True, has_gate=False, dtype=torch.bfloat16):
    shapes = (8, key_width), (2, key_width), (2, value_width)
    q, k, v = (torch.empty(1, 256, *shape, dtype=dtype, requires_grad=True) for shape in shapes)
    cu_seqlens = torch.tensor([0, 100, 256], dtype=torch.int32)
    kv = PackedKV(k, v, cu_seqlens) if is_packed else DenseKV(k, v, cu_seqlens[1:2])
    extras = {"gate": torch.zeros(1, 256, 8), "sink": torch.zeros(8)} if has_gate else {}
    attention(q, kv, Mask(), **extras).sum().backward()


def run():
    read_pages(1, 8, 2, 256)
    train(256, 256)


def run_rest():
    read_pages(1, 32, 8, 128, page_size=256, sink=torch.zeros(32))
    read_pages(1, 14, 2, 64, dtype=torch.float16)
    read_pages(1, 16, 1, 576)
    read_pages(1, 8, 2, 256, dtype=torch.float32)
    read_pages(256, 8, 2, 256)
    train(64, 64, dtype=torch.float16)
    train(128, 128)
    train(192, 128)
    train(256, 256, has_gate=True)
    train(128, 128, is_packed=False, has_gate=True)
