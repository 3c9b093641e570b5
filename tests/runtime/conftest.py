import pytest

from tests.support.cuda_graphs import watch_graphs
from tests.support.tiny_models import tiny_model, tokens


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def graphs(request, monkeypatch):
    """Counts captures and replays, and builds models on the device."""
    counts = watch_graphs(monkeypatch, request.param)
    head_dim = 64 if request.param == "cuda" else 16
    counts.model = lambda *args, **kwargs: tiny_model(*args, head_dim=head_dim, **kwargs).to(request.param)
    counts.tokens = lambda rows, length: tokens(rows, length, request.param)
    yield counts
    assert not counts.refusals, "a capture failed: see the warning"
