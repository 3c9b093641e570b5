"""`deterministic=True`: the same bits alone, in a batch, from the prefix cache, and after a pre-emption."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fla.kernels.args import Inputs
from fla.serving import Engine, Speculation, determinism
from fla.serving.request import Span
from fla.utils import hardware
from tests.models import case as zoo
from tests.serving.support import HYBRID, MOE_HYBRID, adapted, drain, draw, greedy, tiny_engine, tokens
from tests.support.ahead_of_time import GPUS

TYPES = ["gated_deltanet", "kda", "mamba2"]
ATTENTION = {"layer_overrides": {"layers": [1], "mixer": {"type": "Attention", "num_heads": 4, "num_kv_heads": 2}}}
SCORED = {"logprobs": True, "top_logprobs": 3}


def bits(results):
    return [(r.token_ids, r.logprobs, r.top_logprobs, r.prompt_logprobs) for r in results]


def check_invariance(model, lengths, new, pages, **sizes):
    """Each engine has the same shapes, so all must agree."""
    first, *rest = draw(*lengths)
    prompts = [first, first[: 2 * len(first) // 3] + rest[0], *rest]
    kinds = [{}, {"temperature": 1.0, "top_p": 0.9}, {"repetition_penalty": 1.2}, {"prompt_logprobs": True}, {}]
    requests = [{"prompt": p, "seed": i, "max_new_tokens": new + i} | kinds[i % 5] for i, p in enumerate(prompts)]
    alone = Engine(model, deterministic=True, prefix_cache_bytes=0, memory_bytes=2**28, **sizes)
    wanted = bits(alone.generate([request], **SCORED)[0] for request in requests)
    assert bits(alone.generate(requests, **SCORED)) == wanted
    engine = tiny_engine(model, 8 * pages, 8, deterministic=True, **sizes)
    assert bits(engine.generate(requests[::-1], **SCORED)[::-1]) == wanted
    assert bits(warm := engine.generate(requests, **SCORED)) == wanted and warm[0].cached_tokens > 0
    crowded = tiny_engine(model, pages, 0, deterministic=True, **sizes)
    results = [crowded.submit(**requests[index], **SCORED) for index in (0, 3, 1)]  # the first leaves the second a page
    drain(crowded)
    assert bits(results) == [wanted[0], wanted[3], wanted[1]] and crowded.stats.preemptions > 0
    return prompts, wanted


@pytest.mark.parametrize("model_type", [TYPES[0], *(pytest.param(name, marks=pytest.mark.slow) for name in TYPES[1:])])
def test_on_a_cpu(model_type):
    model = zoo.Case(model_type, changes=ATTENTION).model()
    sizes = {"max_running": 4, "prefill_chunk": 128, "page_size": 4}
    prompts, found = check_invariance(model, (150, 9, 1, 70), 8, 41, **sizes)
    assert [found[0][0]] == greedy(model, prompts[:1], 8)


def gpu_model(model_type):
    heads = {"head_dim": 64, "state_size": 128} if model_type == "mamba2" else {"head_dim": 128, "expand_v": 1}
    sizes = {"hidden_size": 512, "num_heads": 16 if model_type == "mamba2" else 4, "vocab_size": 5001, **heads}
    model = zoo.Case(model_type, changes={**ATTENTION, "num_hidden_layers": 3, **sizes}).model()
    return model.to("cuda", torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", TYPES)
def test_on_a_gpu(model_type, monkeypatch):
    monkeypatch.setattr(determinism, "_PREFILL_TOKENS", 1024)  # so that a step has several calls of each kind
    monkeypatch.setattr(determinism, "_DECODE_ROWS", 4)
    lengths = (2500, 90, 1, 700, 1300, 64, 333, 1023)
    check_invariance(gpu_model(model_type), lengths, 70, 41, max_running=8, prefill_chunk=2048)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", TYPES)
def test_every_row_of_a_full_size_call_gives_the_same_bits(model_type):
    """More rows take other kernels and tiles. Here a step needs two decode calls, of which the second is padded."""
    count = determinism._DECODE_ROWS + 11
    prompts = draw(*(1 + 37 * index % 500 for index in range(count)))
    requests = [{"prompt": prompt, "seed": index, "temperature": index % 2} for index, prompt in enumerate(prompts)]
    sizes = {"max_running": count, "prefill_chunk": 8192, "prefix_cache_bytes": 0, "memory_bytes": 2**30}
    generate = partial(Engine(gpu_model(model_type), deterministic=True, **sizes).generate, max_new_tokens=40, **SCORED)
    wanted = bits(generate(requests))
    assert bits(generate(requests[::-1])[::-1]) == wanted
    assert bits(generate([request])[0] for request in requests[::7]) == wanted[::7]


@pytest.mark.parametrize("prefill_chunk", [1000, 4096, 5000, 8192, 16384])
def test_a_step_takes_no_more_prefill_calls_than_its_chunk_needs(prefill_chunk):
    shapes = determinism.FixedShapes(rows=8, prompts=16, tokens=min(prefill_chunk, 4096))
    plan, needed = determinism.Determinism(64, shapes), math.ceil(prefill_chunk / 4096)
    total, request = plan.step_tokens(prefill_chunk), SimpleNamespace(adapter=0)
    assert prefill_chunk - 64 * needed < total <= prefill_chunk
    for first in range(1, 130):  # it shifts the cuts of the second prompt
        spans = [Span(request, 0, first, 0, 0), Span(request, 0, total - first, 1, 1)]
        assert len(plan.calls(spans, is_decode=False)) == needed


@pytest.mark.parametrize("model_type", TYPES)
@pytest.mark.parametrize("gpu", GPUS)
def test_the_recurrences_cut_no_prompt_of_a_prefill(gpu, model_type, monkeypatch):
    """A cut changes the order of a prompt's sums, and would fall differently in each batch."""
    pytest.importorskip("triton")
    from fla.kernels.recurrence.plan import Plan

    def plan(length, heads):
        x = torch.empty(1, length, heads, 128, dtype=torch.bfloat16, device="meta")
        g, cu_seqlens = x if model_type == "kda" else x[..., 0], torch.empty(determinism._PROMPTS + 1, device="meta")
        return Plan(Inputs(x, x, x, g, cu_seqlens=cu_seqlens), erase=model_type != "mamba2")

    monkeypatch.setattr(hardware, "gpu", lambda device: GPUS[gpu])
    assert [plan(determinism._PREFILL_TOKENS, heads).cuts.number for heads in (1, 2, 4, 16)] == [0] * 4
    longer = plan(4 * determinism._PREFILL_TOKENS, 1)
    assert longer.cuts.number > 0 or not longer.tiling.may_split


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_adapters_in_the_batch_and_sleep_change_nothing(where, tmp_path):
    model, prompts = HYBRID.model(), draw(70, 9)
    adapted(model, tmp_path)
    engine = Engine(model.to(where), deterministic=True, max_running=2, prefill_chunk=64)
    engine.load_adapter("a", tmp_path)
    requests = [{"prompt": prompts[0]}, {"prompt": prompts[1], "adapter": "a"}]
    wanted = [engine.generate([request], max_new_tokens=8, **SCORED)[0] for request in requests]
    results = [engine.submit(**request, max_new_tokens=8, **SCORED) for request in requests]
    while engine.busy:
        engine.step()
        if len(results[0].token_ids) == 4 and engine.stats.prefilled_tokens < 100:
            engine.sleep()
            engine.wake()
    assert bits(results) == bits(wanted) and tokens(results[1:]) != greedy(model, prompts[1:], 8)
    assert engine.stats.prefilled_tokens == 3 * 79 - 64


def test_refusals():
    for model, options, error, cause in (
        (zoo.Case("gla").model(), {}, NotImplementedError, "is a GatedLinearAttention"),
        (MOE_HYBRID.model(), {}, NotImplementedError, "is a MoE"),
        (HYBRID.model(**zoo.HYBRID), {}, NotImplementedError, "sliding window"),
        (HYBRID.model(), {"prefill_chunk": 32}, ValueError, "`prefill_chunk` of at least 64"),
        (HYBRID.model(), {"speculation": Speculation()}, ValueError, "cannot be combined"),
        (HYBRID.model(), {"state_dtype": torch.float16}, ValueError, "cannot be combined"),
    ):
        with pytest.raises(error, match=cause):
            Engine(model, deterministic=True, **options)
