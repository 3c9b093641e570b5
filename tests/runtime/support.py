"""Compares whole results of `generate`."""

import pytest
import torch
import transformers

from tests.support.compare import assert_near
from tests.support.tolerances import EXACT

SCORED = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
HAS_MTP = pytest.mark.skipif(not hasattr(transformers.GenerationConfig(), "use_mtp"), reason="needs `use_mtp`")


class Collect:
    def __init__(self):
        self.pieces, self.ends = [], 0

    def put(self, tokens):
        self.pieces.append(tokens.tolist())

    def end(self):
        self.ends += 1


def assert_same_outputs(model, ours, theirs):
    """The tokens, logits and scores, and what the cache gives next."""
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_near(torch.stack(ours.logits), torch.stack(theirs.logits), EXACT)
    found, wanted = torch.stack(ours.scores), torch.stack(theirs.scores)
    assert torch.equal(found.isinf(), wanted.isinf())
    assert_near(found.nan_to_num(neginf=0), wanted.nan_to_num(neginf=0), EXACT)
    assert ours.past_key_values.get_seq_length() == theirs.past_key_values.get_seq_length()
    with torch.no_grad():
        logits = [model(out.sequences[:, -1:], past_key_values=out.past_key_values).logits for out in (ours, theirs)]
    assert_near(*logits, EXACT)
