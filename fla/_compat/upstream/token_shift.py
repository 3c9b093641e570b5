"""Other names of `token_shift`."""

from typing import Any

from torch import Tensor

from fla._compat.upstream.references.exact import off_kernels
from fla.modules.token_shift import token_shift
from fla.ops.cp.context import FLACPContext
from fla.utils.tree import map_tensors


def token_shift_cp(x: Tensor, cp_context: FLACPContext, chunk_indices: Tensor | None = None) -> Tensor:
    """`token_shift` of this rank's part of the tokens."""
    return token_shift(x, cp_context=cp_context)


def naive_token_shift(
    x: Tensor, cu_seqlens: Tensor | None = None, cache: Tensor | None = None, output_cache: bool = False
) -> Any:
    """`token_shift` in plain PyTorch."""
    return map_tensors(lambda y: y.to(x.dtype), token_shift(off_kernels(x), cu_seqlens, cache, output_cache))
