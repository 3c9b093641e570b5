"""Launches of the attention kernels, for `tests.support.ahead_of_time`."""

import torch

from fla.ops.dsa import naive_dsa
from fla.ops.moba import moba_on_kernels, parallel_moba
from fla.ops.nsa import parallel_nsa
from fla.ops.softmax.attention import attention
from fla.ops.softmax.kv import DenseKV, KVView, Mask, PackedKV, PagedKV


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


def sparse_inputs(heads, kv_heads, width, tokens=512):
    shapes = (heads, width), (kv_heads, width), (kv_heads, width)
    return [torch.empty(1, tokens, *shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]


def train_nsa(width, heads=16):
    q, k, v = sparse_inputs(heads, 1, width)
    parallel_nsa(q, k, v, q[..., 0], cu_seqlens=torch.tensor([0, 100, 512])).sum().backward()


def train_moba(width):
    parallel_moba(*sparse_inputs(2, 2, width), None, None, 128, 3).sum().backward()


def train_dsa(width, topk=64):
    q, k, v = sparse_inputs(8, 2, width)
    naive_dsa(q, k, v, q, k[:, :, 0], q[..., 0], topk=topk).sum().backward()


def decode_moba(width):
    q, keys = torch.empty(2, 1, 2, width, dtype=torch.bfloat16), torch.empty(2, 64, 2, width, dtype=torch.bfloat16)
    table, lengths = torch.zeros(2, 64, dtype=torch.int32), torch.ones(2, dtype=torch.int32)
    moba_on_kernels(q, KVView(PagedKV(keys, keys, table, lengths)), 256, 4)


def run_sparse():
    for width in (64, 128, 256):
        train_nsa(width)
        train_moba(width)
        train_dsa(width)
    train_nsa(256, heads=128)
    train_dsa(256, topk=8)
    decode_moba(256)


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
