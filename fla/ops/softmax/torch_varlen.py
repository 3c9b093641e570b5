"""Packed causal attention on `torch.nn.attention.varlen`, which is FlashAttention 2 built into PyTorch.

Unlike the kernels here, its backward pass adds with atomics, so its gradients differ from run to run.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.softmax.kv import PackedKV
from fla.utils import hardware

_TAKES_WINDOWS = torch.__version__ >= "2.11"


def supports(q: Tensor, kv: PackedKV) -> bool:
    if not (_TAKES_WINDOWS and q.is_cuda and q.dtype in (torch.bfloat16, torch.float16) and q.numel() > 0):
        return False
    is_one_width = kv.values.shape == kv.keys.shape and q.shape[3] % 8 == 0 and q.shape[3] <= 256
    return is_one_width and hardware.gpu(q.device).arch >= 80


def attend(q: Tensor, kv: PackedKV, window: int | None, scale: float) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    tokens, heads = q.shape[1:3]
    # The tokens after the last sequence become one more, or they and their gradients would be left unwritten.
    cu_seqlens = F.pad(kv.cu_seqlens.clamp(0, tokens).int(), (0, 1), value=tokens)
    k, v = (x[0].repeat_interleave(heads // x.shape[2], 1) for x in (kv.keys, kv.values))
    reach = (-1 if window is None else window - 1, 0)
    o = varlen_attn(q[0].contiguous(), k, v, cu_seqlens, cu_seqlens, tokens, tokens, scale=scale, window_size=reach)
    is_used = torch.arange(tokens, device=q.device) < cu_seqlens[-2]
    return torch.where(is_used[:, None, None], o, 0)[None]  # type: ignore[arg-type]
