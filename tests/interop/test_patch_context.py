"""Context parallelism on patched hybrids, against each document alone in one process."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from fla.distributed.context import own_part
from tests.distributed.ranks import on_ranks
from tests.support.compare import assert_near
from tests.support.patched_hybrids import named_gradients, pair, tiny_hybrid, tokens

# Over three ranks of 7 tokens, with one pad: a document that reaches all of them, and one that ends at a border.
LAYOUTS = [(2, 15, 3), (7, 9, 4)]


def assert_ranks_match_one_process(kinds):
    for kind in kinds:
        plain, patched = pair(kind)
        patched.gradient_checkpointing_enable({"use_reentrant": False})
        for lengths in LAYOUTS:
            parts = [tokens(1, length) for length in lengths]
            items = sum(lengths) - len(lengths)
            losses = [F.cross_entropy(plain(x).logits[0, :-1], x[0, 1:], reduction="sum") for x in parts]
            expected = sum(losses) / items
            batch = {
                "input_ids": torch.cat(parts, 1),
                "shift_labels": torch.cat([F.pad(x[:, 1:], (0, 1), value=-100) for x in parts], 1),
                "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
            }
            inputs = own_part(batch, dist.group.WORLD, -100)
            loss = patched(**inputs, num_items_in_batch=items).loss
            found = named_gradients(patched, loss) | {"loss": loss.detach()}
            for name, value in (named_gradients(plain, expected) | {"loss": expected}).items():
                dist.all_reduce(total := found[name].contiguous())
                assert_near(total, value, 1e-4, f"{name} of {kind}")
    with pytest.raises(ValueError, match="needs `shift_labels`"):
        patched(inputs["input_ids"], labels=inputs["input_ids"], cp_context=inputs["cp_context"])


@pytest.mark.slow
def test_three_ranks_give_the_loss_and_gradients_of_one():
    kinds = ["qwen3_5_text", "kimi_linear", "lara_mini", "bamba", "lfm2", "qwen4_moe_text", "glm5_next"]
    for kind in kinds:
        tiny_hybrid(kind)  # skips a release that lacks it
    on_ranks(3, assert_ranks_match_one_process, kinds)
