"""Upstream FLA's reference functions, in its layouts. Each runs an op's PyTorch path, and never a kernel.

`fla.ops` describes the arguments. No result depends on a `chunk_size`, except in `ttt` and `titans`.
"""
