"""Options, scheduling, refusals and recovery."""

import math
from array import array
from collections import Counter

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from fla.serving import Engine, Options, QueueFull
from fla.serving import engine as engine_file
from fla.serving.request import Request, Span
from fla.serving.sampler import sample
from tests.models.case import Case
from tests.serving.support import HYBRID, RECURRENT, SMALL, Letters, drain, draw, greedy, tiny_engine, tokens
from tests.support.compare import assert_near
from tests.support.cuda_graphs import rerun_python, watch_graphs
from tests.support.manual import run_page

DEVICES = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def model():
    return HYBRID.model()


@DEVICES
def test_scores_and_hidden_states_survive_chunks_hits_and_preemption(model, where):
    engine, prompts = tiny_engine(model.to(where), 12, 2, **SMALL), draw(21, 14, 1, 18)
    engine.generate(prompts[:1], max_new_tokens=1)
    results = engine.generate(prompts, max_new_tokens=14, logprobs=True, prompt_logprobs=True, hidden_states=True)
    assert engine.stats.preemptions > 0
    for prompt, result in zip(prompts, results, strict=True):
        ids = torch.tensor([prompt + result.token_ids], device=where)
        output = model(ids[:, :-1], output_hidden_states=True)
        assert len(result.prompt_logprobs) == len(prompt) - 1
        scores = output.logits[0].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
        assert_near(torch.tensor(result.prompt_logprobs + result.logprobs), scores, 2e-5)
        assert_near(result.hidden_states, output.hidden_states[-1][0], 2e-5)


def test_a_prompt_can_be_scored_alone(model):
    ids = torch.tensor(draw(600))
    (result,) = Engine(model).generate(ids, max_new_tokens=0, prompt_logprobs=True)
    assert (result.token_ids, result.finish_reason) == ([], "length")
    assert_near(-torch.tensor(result.prompt_logprobs).mean(), model(ids, labels=ids).loss, 1e-5)


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(0.7, 0, 1), (1.5, 5, 1), (1, 0, 0.6), (2, 6, 0.7)])
def test_samples_follow_the_distribution_of_generate(temperature, top_k, top_p):
    logits, count = torch.randn(1, 12), 8000
    warped = TopKLogitsWarper(top_k or 12)(None, TemperatureLogitsWarper(float(temperature))(None, logits))
    wanted = TopPLogitsWarper(top_p)(None, warped).softmax(1)[0]
    request = Request(0, array("q", [1]), Options(1, temperature, top_k, top_p, seed=3), 0, set())
    drawn = sample(logits.expand(count, -1), [Span(request, 0, end, 0, 0) for end in range(count)])
    found = drawn.bincount(minlength=12) / count
    assert ((found - wanted).abs() <= 4 * (wanted / count).sqrt()).all()  # four standard deviations


@DEVICES
def test_a_seeded_request_draws_the_same_in_any_company(model, where):
    own = {"prompt": draw(9)[0], "temperature": 1.3, "top_p": 0.9, "seed": 7, "max_new_tokens": 20}
    others = [{"prompt": prompt, "temperature": n, "top_k": n} for n, prompt in enumerate(draw(12, 7, seed=1))]
    alone, another = Engine(model.to(where)).generate([own, own | {"seed": 8}])
    crowded = tiny_engine(model, 12, 0, **SMALL)
    results = crowded.generate([*others, own], max_new_tokens=20)
    assert results[2].token_ids == alone.token_ids != another.token_ids and crowded.stats.preemptions > 0
    assert tokens(results[:2]) == greedy(model, [other["prompt"] for other in others], 20)


def test_equal_prompts_get_their_own_samples(model):
    engine = Engine(model)

    def run(**options):
        torch.manual_seed(1)
        return tokens(engine.generate([[5], [5]], temperature=1, max_new_tokens=8, **options))

    for options in ({}, {"seed": 0}):
        assert run(**options) == (pair := run(**options)) and pair[0] != pair[1]
    assert tokens(engine.generate([[5]], temperature=1e-300, max_new_tokens=4)) == greedy(model, [[5]], 4)


def test_stops(model):
    (answer,) = greedy(model, [Letters().encode("abc")], 12)
    text, end = Letters().decode(answer), answer.index(answer[5]) + 1
    model.generation_config.eos_token_id = [answer[5]]
    ways = [{}, {"ignore_eos": True}]
    ways += [{"ignore_eos": True, **way} for way in ({"stop_token_ids": answer[:1]}, {"stop": ["?!?", text[6:9]]})]
    results = Engine(model, Letters()).generate([{"prompt": "abc", **way} for way in ways], max_new_tokens=12)
    cut = text.index(text[6:9])
    assert tokens(results) == [answer[:end], answer, answer[:1], answer[: cut + 3]]
    assert [result.finish_reason for result in results] == ["stop", "length", "stop", "stop"]
    assert (results[1].text, results[3].text) == (text, text[:cut])


def test_a_long_prompt_keeps_to_the_budget_and_never_stalls_decoding(model):
    engine = Engine(model, **SMALL)
    short, long = engine.submit([4], max_new_tokens=30), engine.submit(draw(150)[0], max_new_tokens=1)
    engine.step()
    while not long.token_ids:
        before = engine.stats.prefilled_tokens
        assert short in [update.result for update in engine.step()]
        assert engine.stats.prefilled_tokens - before <= SMALL["prefill_chunk"]
    assert len(short.token_ids) == 1 + math.ceil(150 / 16) and engine.stats.tokens_per_second > 0


def test_generate_starts_the_longest_output_first(model):
    engine, heads = Engine(model, max_running=2), []
    model.lm_head.register_forward_hook(lambda _, inputs, logits: heads.append(len(logits)))
    results = engine.generate([{"prompt": [5], "max_new_tokens": new} for new in (3, 3, 6)])
    assert [len(result.token_ids) for result in results] == [3, 3, 6]
    assert heads == [2, 2, 2, 1, 1, 2, 2]  # the fourth step has one for its decode and one for its prompt


def test_a_shared_beginning_shorter_than_a_chunk_is_cached(model):
    prompts = [draw(22)[0] + end for end in draw(5, 6, 7, 8, seed=1)]
    engine = Engine(model, page_size=4)
    results = engine.generate(prompts, max_new_tokens=3)
    assert [result.cached_tokens for result in results] == [0, 0, 20, 20]
    assert tokens(results) == greedy(model, prompts, 3)
    assert (engine.stats.prefix_hits, engine.stats.prefix_misses, engine.stats.cached_tokens) == (2, 2, 40)


def test_the_least_recently_used_snapshot_goes_first():
    model, (a, b, c) = RECURRENT.model(), draw(17, 17, 17)
    size = Engine(model, **SMALL)._runner.capacity.slot_bytes
    engine = Engine(model, prefix_cache_bytes=2 * size, **SMALL)
    hits = [engine.generate([prompt], max_new_tokens=1)[0].cached_tokens for prompt in (a, b, a, c, a, b)]
    assert hits == [0, 0, 16, 0, 16, 0] and engine.stats.prefix_cache_bytes == 2 * size


def test_changed_weights_empty_the_prefix_cache(model, monkeypatch):
    watch_graphs(monkeypatch)
    engine, prompts = Engine(model, **SMALL), draw(30)
    engine.generate(prompts, max_new_tokens=2)
    for replaces in (False, True):
        model.load_state_dict(HYBRID.model().state_dict(), assign=replaces)
        result = engine.submit(prompts[0], max_new_tokens=4)
        assert (engine.stats.graphs == 0) == replaces
        drain(engine)
        assert result.cached_tokens == 0 and [result.token_ids] == greedy(model, prompts, 4)
    model.double()
    with pytest.raises(ValueError, match="make a new engine"):
        engine.submit([1])


@pytest.mark.parametrize(
    ("prompt", "options", "error", "cause"),
    [
        ([], {}, ValueError, "`prompt` is empty"),
        ([1, 64], {}, ValueError, "id 64, outside the vocabulary"),
        ([-1], {}, ValueError, "id -1"),
        ([1.5], {}, TypeError, "`prompt` must be a flat list"),
        ([[1]], {}, TypeError, "`prompt` must be a flat list"),
        ("text", {}, ValueError, "`tokenizer`"),
        ([1], {"stop": "x"}, ValueError, "`tokenizer`"),
        ([1], {"stop": [""]}, ValueError, "`stop`"),
        ([1], {"adapter": "x"}, ValueError, "`adapter` 'x' is unknown"),
        ([1] * 30, {"max_new_tokens": 4}, ValueError, "can never fit.* 32 tokens"),
        ([1], {"stop_token_ids": [99]}, ValueError, "`stop_token_ids` holds the id 99"),
        ([1], {"max_new_tokens": -1}, ValueError, "`max_new_tokens`"),
        ([1], {"temperature": float("nan")}, ValueError, "`temperature`"),
        ([1], {"top_k": 1.5}, ValueError, "`top_k`"),
        ([1], {"top_p": 0}, ValueError, "`top_p`"),
        ([1], {"seed": "1"}, ValueError, "`seed`"),
        ([1], {"logprobs": 5}, TypeError, "`logprobs`"),
        ([1], {"num_beams": 2}, TypeError, "num_beams"),
    ],
)
def test_a_bad_request_is_refused_and_harms_no_other(model, prompt, options, error, cause):
    engine, prompts = tiny_engine(model, 8, 0, **SMALL | {"prefill_chunk": 32}), draw(30)
    fits_exactly = engine.submit(prompts[0], max_new_tokens=3)
    engine.step()
    with pytest.raises(error, match=cause):
        engine.submit(prompt, **options)
    with pytest.raises(error, match=rf"prompts\[1\]: .*{cause}"):
        engine.generate([[1], {"prompt": prompt, **options}], max_new_tokens=1)
    assert len(drain(engine)) == 3 and [fits_exactly.token_ids] == greedy(model, prompts, 3)


@pytest.mark.parametrize("model_type", ["cat", "log_linear_mamba2"])
def test_a_request_beyond_the_models_longest_sequence_is_refused(model_type):
    engine = Engine(Case(model_type).model(), max_running=1)
    with pytest.raises(ValueError, match=r"can never fit: (CATModel|LogLinearMamba2) holds"):
        engine.submit([1], max_new_tokens=2**14 + 1)


def test_the_queue_has_a_limit_which_generate_respects(model):
    engine, prompts = Engine(model, max_queue=1), draw(3, 4, 5)
    early = engine.submit(prompts[0], max_new_tokens=2)
    with pytest.raises(QueueFull, match="max_queue=1"):
        engine.submit([1])
    assert tokens(engine.generate(prompts, max_new_tokens=2)) == greedy(model, prompts, 2)
    assert [update.token_id for update in drain(engine)] == early.token_ids  # kept for whoever streams


def test_bad_engines(model):
    class Scaled(type(model)):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs).logits

    for given, sizes, cause in (
        (model, {"max_running": 0}, "`max_running`"),
        (model, {"memory_bytes": 1000}, "`memory_bytes` is 1000.*needs at least"),
        (model.model, {}, "must be a `fla` language model"),
        (Scaled(model.config).eval(), {}, "`forward` of its own"),
        (HYBRID.model().train(), {}, "training mode"),
    ):
        with pytest.raises((TypeError, ValueError), match=cause):
            Engine(given, **sizes)


def test_a_step_that_fails_midway_loses_no_request(model):
    engine, prompts, calls = Engine(model, **SMALL), draw(20, 5, 9, 30), Counter()

    def sometimes(*_):
        calls["all"] += 1
        if calls["all"] in (2, 7, 13):
            raise torch.OutOfMemoryError

    wanted, results = greedy(model, prompts, 6), [engine.submit(prompt, max_new_tokens=6) for prompt in prompts]
    model.model.layers[1].register_forward_pre_hook(sometimes)
    while engine.busy:
        try:
            calls["tokens"] += len(engine.step())
        except torch.OutOfMemoryError:
            calls["failed"] += 1
    assert tokens(results) == wanted and (calls["failed"], calls["tokens"]) == (3, 24)
    calls["all"] = 0
    with pytest.raises(torch.OutOfMemoryError):
        engine.generate(prompts)
    assert not engine.busy


def test_nan_in_one_request_reaches_no_other(model, monkeypatch):
    watch_graphs(monkeypatch)
    model.model.embeddings.weight.data[2] = torch.nan
    model.lm_head.weight.data[2] = 0
    prompts = draw(3, 19, 6)
    results = tiny_engine(model, 14, 0, **SMALL).generate([[2] * 20, [2], *prompts], max_new_tokens=6)
    assert tokens(results[2:]) == greedy(model, prompts, 6)


def test_rows_that_pad_a_batch_never_reach_a_models_longest_sequence(monkeypatch):
    watch_graphs(monkeypatch, stand_in=rerun_python)
    engine = Engine(Case("log_linear_mamba2", changes={"head_dim": 16, "state_size": 16}).model(), max_running=4)
    engine.generate([[5]] * 3, max_new_tokens=5)
    (counts,) = (stack for stack in engine._runner.pool.stacks if not stack.is_floating_point())
    capacity = engine._runner.capacity
    assert counts[0, [0, capacity.empty_slot, capacity.spare_slot]].tolist() == [5, 0, 1]


@DEVICES
@pytest.mark.parametrize("how", ["bfloat16", "autocast", "inference_mode"])
def test_modes(model, how, where):
    model.to(where, torch.bfloat16 if how == "bfloat16" else None)
    ids = torch.tensor(draw(40), device=where)
    with torch.autocast(where, torch.bfloat16, how == "autocast"), torch.inference_mode(how == "inference_mode"):
        engine = Engine(model, **SMALL)
    (result,) = engine.generate(ids, max_new_tokens=5, hidden_states=True)
    ids = torch.cat([ids, ids.new_tensor([result.token_ids[:-1]])], 1)
    assert_near(result.hidden_states, model.float().model(ids)[0][0], 2e-5 if how == "inference_mode" else 5e-2)


def test_only_a_long_batch_shows_progress(model, monkeypatch, capsys):
    engine = Engine(model)
    for quiet_seconds, progress in ((60, True), (0, False), (0, True)):
        assert capsys.readouterr().err == ""
        monkeypatch.setattr(engine_file, "_QUIET_SECONDS", quiet_seconds)
        engine.generate(draw(1, 2), max_new_tokens=1, progress=progress)
    assert "2/2" in capsys.readouterr().err


def test_the_page_runs_as_printed(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    page = run_page("serving", tmp_path, monkeypatch)
    assert tokens(page.results[:1]) == greedy(page.model, page.prompts[:1], 8)
    assert page.story.finish_reason == "cancelled" and page.tuned.token_ids != page.plain.token_ids
