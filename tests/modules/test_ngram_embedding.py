"""N-gram embeddings on the kernels, and their options. The tests of conversion compare them with transformers'."""

import pytest
import torch

from fla.modules.ngram_embedding import NgramEmbedding
from fla.state.batch import Batch
from fla.state.eager import EagerState
from tests.models.case import Case
from tests.models.cases_mixed import NGRAMS, STREAMS
from tests.support.compare import assert_near
from tests.support.pooled import PooledDecoder


def test_large_ids_choose_the_same_rows_under_autocast(kernel_device):
    module, ids = NgramEmbedding(4, 2, **NGRAMS | {"multipliers": [3, 5, 7]}), [248_319, 70_001, 9, 131_073, 257]
    earlier = [[9, 9], [248_319, 9], [70_001, 248_319], [9, 9], [131_073, 9]]
    expected, rows = [], []
    for token, (last, before) in zip(ids, earlier, strict=True):
        bigram = 3 * token ^ 5 * last
        trigram = bigram ^ 7 * before
        expected.append([bigram % 23, 23 + bigram % 29, 52 + trigram % 31, 83 + trigram % 37])
    module.to(kernel_device).table.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0]))
    streams, ids = torch.randn(1, 5, 8, device=kernel_device), torch.tensor([ids], device=kernel_device)
    with torch.autocast(streams.device.type, torch.float16):
        module(streams, ids, EagerState(Batch(1, 5)))
    assert rows[0][0].tolist() == expected


@pytest.mark.slow
def test_steps_on_a_pool_equal_one_pass(kernel_device):
    changes = STREAMS | {"num_hidden_layers": 1, "layer_overrides": {"ngrams": NGRAMS}}
    model, ids = (
        Case("gated_deltanet").model(**changes).to(kernel_device),
        torch.randint(64, (2, 4), device=kernel_device),
    )
    with torch.no_grad():
        assert_near(PooledDecoder(model, 2, 8).steps(ids), model(ids, use_cache=False).logits, 2e-3)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"layer_overrides": {"ngrams": NGRAMS}}, "need `residual_streams`"),
        (STREAMS | {"layer_overrides": {"ngrams": NGRAMS | {"head_sizes": [5, 7, 11]}}}, "`head_sizes` needs"),
        (STREAMS | {"layer_overrides": {"ngrams": NGRAMS | {"multipliers": [2**63, 1]}}}, "`multipliers` takes"),
        (STREAMS | {"layer_overrides": {"ngrams": NGRAMS | {"multipliers": 3}}}, "must be a list"),
    ],
)
def test_bad_options_are_named(changes, named):
    with pytest.raises(ValueError, match=named):
        Case("gated_deltanet").model(**changes)
