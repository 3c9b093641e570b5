"""MLA's cache of latents. `tests/compat` opens one that holds expanded heads."""

import pytest
import torch

from fla.layers import MultiheadLatentAttention
from fla.models.utils import Cache
from fla.serving import Engine
from tests.models.case import Case
from tests.serving.support import SMALL, adapted, draw, greedy, tokens
from tests.support.compare import HALF, assert_near
from tests.support.cuda_graphs import watch_graphs
from tests.support.pooled import PooledDecoder
from tests.support.tiny_models import uncached

LATENT, EXPANDED = [16 + 4], [3 * (8 + 4), 3 * 6]


def mla(window=None):
    scaling = {"rope_type": "yarn", "factor": 4.0, "mscale_all_dim": 1.0}
    return MultiheadLatentAttention(32, 3, 8, 4, 16, 6, 8, None, window, rope_scaling=scaling, layer_idx=0).double()


def widths(cache):
    return [x.shape[2] for x in cache[0]["attn_state"]]


@pytest.mark.parametrize("window", [None, 7])
def test_only_a_long_call_expands_the_history(window, monkeypatch):
    layer, cache, x = mla(window), Cache(), torch.randn(2, 90, 32).double()
    wanted, split, expanded = layer(x)[0], layer._split, []
    monkeypatch.setattr(layer, "_split", lambda kv, k_rope: expanded.append(kv.shape[1]) or split(kv, k_rope))
    found = torch.cat([layer(part, None, cache)[0] for part in x.split([9, 1, 4, 75, 1], 1)], 1)
    assert_near(found, wanted, 1e-11)
    torch.testing.assert_close(*(torch.autograd.grad(o.square().sum(), layer.parameters()) for o in (found, wanted)))
    assert widths(cache) == LATENT and expanded == [9, 75 + (window or 14)]


@pytest.mark.parametrize("is_hooked_first", [True, False])
def test_a_hook_on_the_folded_matrix_is_never_skipped(is_hooked_first):
    layer, cache, x = mla(), Cache(), torch.randn(2, 10, 32).double()
    if not is_hooked_first:
        layer(x[:, :9], None, cache)
    layer.kv_proj[2].register_forward_hook(lambda module, args, y: y.tanh())
    if is_hooked_first:
        layer(x[:, :9], None, cache)
    assert_near(layer(x[:, 9:], None, cache)[0], layer(x)[0][:, 9:], 1e-11)
    assert widths(cache) == (EXPANDED if is_hooked_first else LATENT)


@pytest.mark.parametrize("window", [None, 7])
def test_the_engine_expands_the_history_of_a_long_chunk(window):
    model, prompts = Case("mla", changes={"window_size": window}).model(), draw(230, 3)
    found = Engine(model, prefill_chunk=140).generate(prompts, max_new_tokens=3)
    assert tokens(found) == greedy(model, prompts, 3)


def test_adapters_of_the_folded_matrix_are_chosen_by_request(tmp_path):
    model, prompts = Case("mla").model(), draw(21, 3)
    models = {None: model, "a": adapted(model, tmp_path, ["kv_proj.2"])}
    engine, wanted = Engine(model, **SMALL), [greedy(own, prompts, 5) for own in models.values()]
    engine.load_adapter("a", tmp_path)
    found = engine.generate([{"prompt": x, "adapter": name} for name in models for x in prompts], max_new_tokens=5)
    assert wanted[0] != wanted[1] and tokens(found) == wanted[0] + wanted[1]


@torch.no_grad()
def test_the_kernels_read_the_latent_in_its_pages(kernel_device):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_head_dim": None, "num_hidden_layers": 1}
    case = Case("mla", changes=sizes)
    model, ids = case.model(), case.tokens(2)[:, :4]
    wanted = uncached(model, ids)
    decoder, ids = PooledDecoder(model.to(kernel_device, HALF), 2, 8), ids.to(kernel_device)
    assert [x.shape[2] for x in decoder.pool.pages[0]] == [576]
    assert_near(torch.cat([decoder.step(ids[:, :3]), decoder.step(ids[:, 3:])], 1), wanted, 3e-2)


@pytest.mark.gpu
def test_one_graph_decodes_all_lengths(monkeypatch):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_head_dim": None, "num_hidden_layers": 1}
    model, graphs = Case("mla", changes=sizes).model().to("cuda", HALF), watch_graphs(monkeypatch, "cuda")
    engine = Engine(model)
    engine.generate(draw(9), max_new_tokens=4)
    captures = graphs.captures
    engine.generate(draw(3000), max_new_tokens=4)
    assert graphs.captures == captures > 0 and graphs.replays > 4
