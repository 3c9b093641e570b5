"""The sparse layers on their kernels, over each kind of KV cache."""

import pytest
import torch

from fla.serving import Engine
from tests.models.case import Case
from tests.ops.softmax.layouts import cases
from tests.serving.support import draw
from tests.support.compare import assert_near
from tests.support.cuda_graphs import watch_graphs
from tests.support.pooled import PooledDecoder
from tests.support.tiny_models import uncached

HEADS = {"num_heads": 2, "num_kv_heads": 1}
INDEXED = {"type": "IndexedAttention", "index_heads": 2, "index_head_dim": 16, "index_group_size": 2, "index_budget": 4}
MODELS = {
    "nsa": Case("nsa", changes=HEADS | {"block_size": 2, "block_counts": 4, "window_size": 3}),
    "moba": Case("moba", changes=HEADS | {"moba_chunk_size": 3, "moba_topk": 2}),
    "indexed": Case("transformer", changes={"layer_overrides": {"mixer": INDEXED | HEADS | {"head_dim": 16}}}),
}
TOLERANCE = 5e-3


def assert_most_tokens_near(found, wanted):
    """Rounding to float16 may change a token's choice of blocks."""
    errors = (found.cpu().float() - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    assert errors.isfinite().all() and (errors > TOLERANCE).sum() <= max(errors.numel() // 20, 1)


@torch.no_grad()
@pytest.mark.parametrize("name", cases(MODELS, slow=("nsa", "moba")))
def test_packed_padded_and_paged_keys(kernel_device, name):
    case = MODELS[name]
    model, ids = case.model(num_hidden_layers=1), case.tokens(2)[:, :13]
    wanted = uncached(model, ids)
    model, ids = model.to(kernel_device, torch.float16), ids.to(kernel_device)

    cu_seqlens = torch.tensor([0, 3, 14], device=kernel_device)
    prompt = model(torch.cat([ids[0, :3], ids[1, :11]])[None], cu_seqlens=cu_seqlens, use_cache=True)
    step = model(torch.stack([ids[0, 3:5], ids[1, 11:]]), past_key_values=prompt.past_key_values).logits
    assert_most_tokens_near(torch.cat([prompt.logits[0, :3], step[0]]), wanted[0, :5])
    eager = torch.cat([prompt.logits[0, 3:], step[1]])
    assert_most_tokens_near(eager, wanted[1])

    decoder = PooledDecoder(model, 1, 64)
    assert_near(torch.cat([decoder.step(ids[1:, :12]), decoder.step(ids[1:, 12:])], 1)[0], eager, TOLERANCE)


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.parametrize("name", MODELS)
def test_generate_and_the_engine_replay_a_graph(name, monkeypatch):
    graphs, prompts = watch_graphs(monkeypatch, "cuda"), draw(70, 9)
    model = MODELS[name].model(num_hidden_layers=1).to("cuda", torch.float16)
    ids = torch.tensor(prompts[:1], device="cuda")
    output = model.generate(ids, max_new_tokens=24, min_new_tokens=24, output_logits=True, return_dict_in_generate=True)
    assert graphs.replays > 0
    assert_most_tokens_near(torch.stack(output.logits, 1), uncached(model, output.sequences)[:, -25:-1].cpu().float())

    engine = Engine(model, prefill_chunk=32)
    for prompt, result in zip(prompts, engine.generate(prompts, max_new_tokens=24, logprobs=True), strict=True):
        ids = torch.tensor([prompt + result.token_ids], device="cuda")
        scores = uncached(model, ids)[0, :-1].float().log_softmax(1).gather(1, ids[0, 1:, None])[len(prompt) - 1 :]
        assert_most_tokens_near(torch.tensor(result.logprobs)[:, None], scores.cpu())
    assert engine.stats.graphs > 0
