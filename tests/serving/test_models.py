"""Served tokens equal those of `generate`, for every model type."""

from dataclasses import replace

import pytest
import torch

import fla
from fla.serving import Engine, runner
from fla.utils.hardware import uses_kernels
from tests.models import case as zoo
from tests.serving.support import HYBRID, MOE_HYBRID, RECURRENT, SMALL, draw, each, greedy, tokens
from tests.support.compare import assert_near
from tests.support.cuda_graphs import record_operators, rerun_python, watch_graphs

WINDOWED = replace(RECURRENT, variant="window", changes=zoo.HYBRID)
CASES = [*zoo.table(), HYBRID, WINDOWED, MOE_HYBRID]
PROMPTS = draw(1, 37, 5, 18, 2)
NEW = (6, 3, 9, 5, 7)  # so that requests leave from the middle of the batch


def check_cold_and_warm(model, **sizes):
    engine = Engine(model, **SMALL | sizes)
    wanted = [row[:new] for row, new in zip(greedy(model, PROMPTS, max(NEW)), NEW, strict=True)]
    requests = [{"prompt": prompt, "max_new_tokens": new} for prompt, new in zip(PROMPTS, NEW, strict=True)]
    cold, warm = engine.generate(requests, logprobs=True), engine.generate(requests, logprobs=True)
    assert tokens(cold) == tokens(warm) == wanted
    assert cold[1].cached_tokens == 0 and warm[1].cached_tokens >= 24
    with torch.no_grad():  # equal tokens alone would hide a slightly wrong state
        ids = torch.tensor([PROMPTS[1] + wanted[1]], device=model.device)
        scores = model(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[-NEW[1] :, 0]
    for results in (cold, warm):
        assert_near(torch.tensor(results[1].logprobs), scores, 1e-3)
    return engine


@each(CASES, lambda case: case.variant != "" and case not in (WINDOWED, MOE_HYBRID))
def test_greedy_tokens_equal_generates(case):
    check_cold_and_warm(case.model())


@each([case for case in CASES if "graph" not in case.lacks], lambda case: case not in (RECURRENT, HYBRID, WINDOWED))
def test_padding_to_a_graphs_shape_changes_nothing(case, monkeypatch):
    is_recordable = case in (RECURRENT, HYBRID, WINDOWED)  # other CPU paths read `cu_seqlens` on the host
    graphs = watch_graphs(monkeypatch, stand_in=record_operators if is_recordable else rerun_python)
    engine = check_cold_and_warm(case.model())
    assert graphs.replays > 20 and engine.stats.graphs > 0


@pytest.mark.gpu
@each(CASES, lambda case: case.variant != "" and case not in (HYBRID, WINDOWED, MOE_HYBRID))
def test_on_a_gpu(case):
    engine = check_cold_and_warm(case.model().cuda(), prefill_chunk=32)
    assert (engine.stats.graphs == 0) == ("graph" in case.lacks)


def test_a_history_that_outgrows_its_graph(monkeypatch):
    watch_graphs(monkeypatch)
    model, prompts = HYBRID.model(), draw(252, 9)
    engine = Engine(model)
    ahead = engine.stats.graphs
    assert tokens(engine.generate(prompts, max_new_tokens=9)) == greedy(model, prompts, 9)
    assert (ahead, engine.stats.graphs) == (9, 10)


def test_one_graph_serves_all_lengths_where_pages_are_read_in_place(device, monkeypatch):
    model, prompts = zoo.Case("transformer", changes={"num_hidden_layers": 1}).model(), draw(7, 2)
    wanted = greedy(model.to(device), prompts, 4)
    watch_graphs(monkeypatch, device.type)
    monkeypatch.setattr(runner, "_LEAST_HISTORY", 4)
    engine = Engine(model, max_running=3, prefill_chunk=6, page_size=4, memory_bytes=2**16)
    assert tokens(engine.generate(prompts, max_new_tokens=4)) == wanted
    # Three sizes of decode steps, and one prefill. Without kernels each longer history needs another, and prompts none.
    assert (engine.stats.graphs, len(engine._runner.prefills.graphs)) == (
        (4, 1) if uses_kernels(model.lm_head.weight) else (5, 0)
    )


def test_a_recurrent_models_graphs_are_ready_at_the_start(monkeypatch):
    watch_graphs(monkeypatch)
    model, prompts = RECURRENT.model(), draw(*range(90, 310, 20))
    engine = Engine(model, max_running=10, prefill_chunk=300)
    assert engine.stats.graphs == 8
    assert tokens(engine.generate(prompts, max_new_tokens=12)) == greedy(model, prompts, 12)
    assert engine.stats.graphs == 8


@pytest.mark.slow
def test_a_hybrids_prompts_and_steps_are_one_replay_each(kernel_device, monkeypatch):
    model, prompts = HYBRID.model(), draw(11, 3)
    wanted = greedy(model.to(kernel_device), prompts, 3)
    graphs = watch_graphs(monkeypatch, kernel_device.type)
    engine = Engine(model, max_running=2, prefill_chunk=8, page_size=4, memory_bytes=2**20, prefix_cache_bytes=0)
    monkeypatch.setattr(type(model.model), "run_tokens", None)  # the layers' Python has run for the last time
    assert tokens(engine.generate(prompts, max_new_tokens=3)) == wanted
    assert (graphs.captures, graphs.replays) == (3, 2 + 2)


@pytest.mark.slow
def test_converted_smollm2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, source = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name).float()
    system = {"role": "system", "content": "You answer questions about geography and arithmetic in one sentence."}
    questions = ("What is the capital of France?", "What is 2 + 2?", "Name a long river, and say where it ends.")
    chats = [[system, {"role": "user", "content": question}] for question in questions]
    texts = [tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) for chat in chats]
    wanted = [greedy(source, [tokenizer.encode(text)], 12)[0] for text in texts]
    engine = Engine(fla.from_transformers(source).eval(), tokenizer, prefill_chunk=32, page_size=8, memory_bytes=2**27)
    cold, warm = (engine.generate(texts, max_new_tokens=12) for _ in range(2))
    assert tokens(cold) == tokens(warm) == wanted
    assert all(result.cached_tokens for result in warm)
    assert "Paris" in cold[0].text and cold[0].finish_reason == "stop"


@pytest.mark.slow
def test_padded_steps_on_the_kernels(kernel_device, monkeypatch):
    model, prompts = RECURRENT.model(), draw(40, 3)
    wanted = greedy(model.to(kernel_device), prompts, 3)
    if kernel_device.type == "cpu":
        watch_graphs(monkeypatch)
    assert tokens(Engine(model, max_running=3, prefill_chunk=32).generate(prompts, max_new_tokens=3)) == wanted
