"""The normaliser of linear attention."""

import torch
from torch.testing import assert_close

from fla import ops


def test_linear_attention_keeps_its_normaliser_exact_and_always_returns_it():
    q = k = v = torch.ones(1, 3, 1, 4, dtype=torch.float16)
    start = torch.full((1, 1, 1, 4), 2.0**17)  # past float16's range, and its steps
    o, (memory, z) = ops.chunk_linear_attn(q, k, v, initial_state=(start.mT.expand(1, 1, 4, 4), start))
    assert memory is None and (z == start + 3).all() and (o == 1).all()
    bare = torch.randn(1, 1, 4, 4)
    assert_close(*(ops.chunk_linear_attn(q, k, v, initial_state=state) for state in (bare, (bare, 0 * start))))
