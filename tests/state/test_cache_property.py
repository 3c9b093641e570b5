"""Any mix of operations on a cache equals one uncached pass over the tokens that remain."""

import copy
import random

import pytest
import torch

from fla.models.utils import Cache
from tests.support.compare import assert_near
from tests.support.tiny_models import tiny_model, tokens, uncached
from tests.support.tolerances import EXACT

OPERATIONS = [
    "prefill",
    "padded",
    "step",
    "step",
    "reorder",
    "rollback",
    "rollback",
    "offload",
    "save",
    "copy",
    "legacy",
]
CASES = [(variant, seed, "cpu") for variant in ("recurrent", "hybrid") for seed in range(6)]


@pytest.mark.parametrize("variant, seed, where", [*CASES, pytest.param("hybrid", 0, "cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_any_mix_of_operations(variant, seed, where, tmp_path):
    choose, model = random.Random(seed), tiny_model(variant, head_dim=64 if where == "cuda" else 16).to(where)
    history = choose.choices(OPERATIONS, k=40)
    cache, ids = Cache(), tokens(2, 0, where)
    mask, floor = torch.ones_like(ids), 0  # rollback cannot go below `floor`

    def feed(length, real=1.0):
        nonlocal ids, mask
        new = tokens(len(ids), length, where)
        ids, mask = torch.cat([ids, new], 1), torch.cat([mask, torch.rand(new.shape, device=where) < real], 1)
        logits = model(new, mask, past_key_values=cache).logits
        for row, keep in enumerate(mask.bool()):
            if count := int(keep[-length:].sum()):
                expected = uncached(model, ids[row, keep][None])[0, -count:]
                assert_near(logits[row, keep[-length:]], expected, EXACT, f"row {row} after {history}")

    for operation in [*history, "prefill"]:
        cache.activate_past_recording()
        if operation in ("prefill", "padded"):
            feed(choose.randint(1, 20), 0.6 if operation == "padded" else 1)
        elif operation == "step":
            feed(1)
        elif operation == "reorder":
            order = torch.tensor(choose.choices(range(len(ids)), k=choose.randint(1, 3)), device=where)
            cache.reorder_cache(order)
            ids, mask = ids[order], mask[order]
        elif operation == "rollback":
            floor = choose.randint(floor, ids.shape[1])
            cache.crop(floor - ids.shape[1])
            ids, mask = ids[:, :floor], mask[:, :floor]
        elif operation == "offload":
            cache.offload(choose.choice([None, 0]) if len(cache) else None)
            cache.offloading = choose.random() < 0.5
        elif operation == "save":
            cache.save(tmp_path / "cache")
            cache, floor = Cache.load(tmp_path / "cache", model), ids.shape[1]
        elif operation == "copy":
            cache = copy.deepcopy(cache)
        else:
            cache, floor = Cache.from_legacy_cache(cache.to_legacy_cache()), ids.shape[1]
        assert cache.get_seq_length() == ids.shape[1]
