"""Comba's optional inputs."""

import torch

import fla.ops
from tests.ops.families import cases_scan
from tests.ops.families.support import exact


def test_comba_without_p_or_beta():
    q, k, v, _, g, beta = exact(cases_scan.NAIVE[0], length=9).tokens.values()
    wanted, _ = cases_scan.comba([], q, k, v, g, torch.ones_like(beta))
    torch.testing.assert_close(fla.ops.chunk_comba(q, k, v, None, g)[0], wanted)
