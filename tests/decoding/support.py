"""Compares the fused step with `mix` in plain PyTorch."""

import copy

import torch

from tests.support.compare import assert_near
from tests.support.pooled import PooledDecoder, without_kernels
from tests.support.tolerances import EXACT


def built(case):
    model = case.model()
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(0, 0.1)
    return model


def assert_as_unfused(model, device, rows, *calls, tolerance=EXACT, **options):
    """After three tokens without kernels, runs `calls`: each None for one token, or the accepted counts of three."""
    ids, reference = torch.randint(3, 64, (rows, 3 + 3 * len(calls))), PooledDecoder(model, rows, 32, 2, **options)
    decoder = PooledDecoder(copy.deepcopy(model).to(device), rows, 32, 2, **options)
    with without_kernels():
        reference.steps(ids[:, :3])
    for ours, theirs in zip([decoder.seen, *decoder.states()], [reference.seen, *reference.states()], strict=True):
        ours.copy_(theirs)
    for counts, tokens in zip(calls, ids[:, 3:].split(3, 1), strict=True):
        tokens, accepted = (tokens[:, :1], None) if counts is None else (tokens, torch.tensor(counts))
        with without_kernels():
            wanted = reference.step(tokens, accepted)
        logits = decoder.step(tokens.to(device), None if counts is None else accepted.to(device))
        assert_near(logits, wanted, tolerance, "logits")
    for index, (ours, theirs) in enumerate(zip(decoder.states(), reference.states(), strict=True)):
        assert_near(ours, theirs, tolerance, f"state {index}")
