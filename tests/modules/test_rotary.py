"""Rotary position embeddings."""

from functools import partial

import pytest
import torch

from fla.modules.rotary import rotate_complex, rotate_pairs
from tests.modules.support import assert_matches, each_dtype, random, random_inputs


@each_dtype
@pytest.mark.parametrize(
    ("interleaved", "pairs", "table"), [(False, 12, (1, 5, 2)), (False, 5, (2, 5, 1)), (True, 5, (2, 5, 2))]
)
def test_rotation(device, dtype, interleaved, pairs, table):
    cos, sin = random(2, *table, pairs, device=device)
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)

    def formula(x):
        y, c, s = x.clone(), cos.to(x), sin.to(x)
        y[..., first] = x[..., first] * c[:, :, :1] - x[..., second] * s[:, :, :1]
        y[..., second] = x[..., second] * c[:, :, -1:] + x[..., first] * s[:, :, -1:]
        return y

    x, dy = random(2, 2, 3, 5, 24, device=device, dtype=dtype).transpose(2, 3)
    assert_matches(partial(rotate_pairs, cos=cos, sin=sin, interleaved=interleaved), formula, {"x": x}, [dy])


def test_complex_rotation(device):
    turn = torch.randn(1, 3, 64, dtype=torch.complex64)

    def formula(x):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turn[:, :, None]).flatten(-2)

    assert_matches(
        partial(rotate_complex, freqs_cis=turn.to(device)), formula, random_inputs(device, x=(2, 3, 20, 128))
    )
