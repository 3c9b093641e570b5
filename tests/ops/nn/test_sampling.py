"""The choice of tokens, against transformers' warpers in float64."""

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from fla.ops.nn.sampling import NOT_FINITE, Sampler, choose_tokens

EVERYTHING = Sampler(True, True, True)
# Temperature, top-k, top-p and min-p.
SETTINGS = [(0.7, 0, 1, 0), (1.5, 5, 1, 0), (1, 0, 0.6, 0), (2, 40, 0.7, 0), (1.2, 0, 0.95, 0.05), (1, 1, 1, 0)]


@pytest.fixture
def vocabulary(device, monkeypatch):
    """One that spans several blocks."""
    if device.type == "cuda":
        return 50_001
    pytest.importorskip("triton")
    monkeypatch.setattr("fla.kernels.nn.sampling._BLOCK", 128)
    return 200


def probabilities(logits, temperature, top_k, top_p, min_p):
    """Tokens with equal logits share their weight, as the order of a sort is not defined for them."""
    scores = TemperatureLogitsWarper(float(temperature))(None, logits.double().cpu()[None])
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or len(logits))(None, scores))
    found = MinPLogitsWarper(min_p)(None, scores).softmax(1)[0]
    _, kind, counts = logits.cpu().unique(return_inverse=True, return_counts=True)
    return (found.new_zeros(len(counts)).index_add(0, kind, found) / counts)[kind]


def table(rows, vocabulary, draws, device):
    settings = [(t, k or vocabulary, p, least, draw) for (t, k, p, least), draw in zip(rows, draws, strict=True)]
    return torch.tensor(settings, dtype=torch.float64, device=device)


@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in (torch.float16, torch.float32))],
)
def test_a_draw_gives_the_token_at_that_point_of_the_distribution(device, vocabulary, dtype):
    rows = SETTINGS * (40 if device.type == "cuda" else 1)
    logits = (3 * torch.randn(len(rows), vocabulary) - 6 * (torch.arange(len(rows)) % 3)[:, None]).to(device, dtype)
    draws = torch.rand(len(rows)).tolist()
    tokens = choose_tokens(logits, EVERYTHING, table(rows, vocabulary, draws, device)).checked.tolist()
    for x, settings, draw, token in zip(logits, rows, draws, tokens, strict=True):
        wanted = probabilities(x, *settings)
        assert wanted[token] > 0 and wanted[:token].sum() - 1e-4 <= draw <= wanted[: token + 1].sum() + 1e-4, settings


def test_tokens_that_tie_at_top_ps_edge_share_what_it_keeps(device, vocabulary):
    logits = torch.full((4, vocabulary), -torch.inf)
    logits[:, [3, 50, 150, 199]] = torch.tensor([1.0, 3, 1, 1]).log()  # 0.6 keeps 3 and one of the ones
    settings = table([(1, 0, 0.6, 0)] * 4, vocabulary, [0.08, 0.09, 0.84, 0.92], device)
    tokens = choose_tokens(logits.to(device, torch.bfloat16), Sampler(True, False, True), settings).tokens
    assert tokens.tolist() == [3, 50, 150, 199]


def test_noise_gives_the_tokens_of_multinomial(device, vocabulary):
    logits = torch.randn(4, vocabulary, device=device).bfloat16()
    torch.manual_seed(1)
    wanted = torch.multinomial(TopKLogitsWarper(20)(None, logits.float() / 0.8).softmax(1), 1)[:, 0]
    torch.manual_seed(1)
    noise = torch.empty_like(logits, dtype=torch.float32).exponential_()
    settings = table([(0.8, 20, 1, 0)] * 4, vocabulary, [0] * 4, device)
    assert torch.equal(choose_tokens(logits, Sampler(True, True), settings, noise).tokens, wanted)


@pytest.mark.parametrize("samples", [False, True])
def test_greedy_rows_and_logits_that_are_not_finite(device, vocabulary, samples):
    logits = torch.randn(6, vocabulary + 3, device=device)[:, :vocabulary]
    logits[0, [7, 150]], logits[2, 140], logits[3, 5], logits[4] = 9, torch.nan, torch.inf, -torch.inf
    rows = [(0, 0, 1, 0), (1e-40, 0, 1, 0), *[(1, 0, 1, 0)] * 3, (0, 0, 1, 0)]
    tokens, checked = choose_tokens(logits, Sampler(samples), table(rows, vocabulary, [0.9] * 6, device))
    best = logits.argmax(1).tolist()
    assert checked.tolist() == [7, best[1], *[NOT_FINITE] * 3, best[5]]
    assert 0 <= tokens.min() <= tokens.max() < vocabulary


def workload():
    """For `tests.support.ahead_of_time`."""
    logits, settings = torch.zeros(2, 248320, dtype=torch.bfloat16), torch.zeros(2, 5, dtype=torch.float64)
    choose_tokens(logits, EVERYTHING, settings)
    choose_tokens(logits.float(), EVERYTHING, settings, logits.float())
    choose_tokens(logits, Sampler())
