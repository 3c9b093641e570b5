"""Logit rules, top log-probabilities, chats, streamed text and grammars."""

import json
import re
from array import array

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import MinPLogitsWarper, TemperatureLogitsWarper

from fla.serving import Engine, SamplingParams
from fla.serving.request import Request, Span
from fla.serving.sampler import sample
from fla.serving.text_stream import TextStream
from tests.serving.support import HYBRID, SCHEMA, SMALL, chat_tokenizer, drain, draw, greedy, tiny_engine, tokens
from tests.support.compare import assert_near

DEVICES = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def engine():
    return Engine(HYBRID.model(vocab_size=260), chat_tokenizer(), **SMALL)


def fail_once(model, call):
    calls = []

    def hook(*_):
        calls.append(None)
        if len(calls) == call:
            raise torch.OutOfMemoryError

    model.lm_head.register_forward_pre_hook(hook)


@DEVICES
def test_rules_equal_those_of_generate_in_a_mixed_batch_with_preemption(where):
    model, prompts = HYBRID.model().to(where), draw(21, 14, 9, 18)
    plain = greedy(model, prompts, 12)
    stop, shunned = plain[1][1], plain[2][0]
    ours = [{"repetition_penalty": 5.0}, {"min_new_tokens": 5, "stop_token_ids": [stop]}]
    theirs = [{"repetition_penalty": 5.0}, {"min_new_tokens": 5, "eos_token_id": stop}]
    ours += [{"logit_bias": {shunned: -50.0, 7: 0.5}}, {}]
    theirs += [{"sequence_bias": {(shunned,): -50.0, (7,): 0.5}}, {}]
    engine = tiny_engine(model, 12, 2, **SMALL)
    results = engine.generate([{"prompt": p, **o} for p, o in zip(prompts, ours, strict=True)], max_new_tokens=12)
    assert engine.stats.preemptions > 0
    for prompt, options, result, unruled in zip(prompts, theirs, results, plain, strict=True):
        wanted = model.generate(torch.tensor([prompt], device=where), max_new_tokens=12, **options)[0, len(prompt) :]
        assert result.token_ids == wanted.tolist() and (result.token_ids != unruled) == bool(options)


@DEVICES
@pytest.mark.parametrize(("presence", "frequency"), [(-3.0, 0), (0, -1.5), (-4.0, 1.5)])
def test_presence_and_frequency_count_the_reply_alone(presence, frequency, where):
    model, (prompt,), reply = HYBRID.model().to(where), draw(30), []
    for _ in range(8):
        logits = model(torch.tensor([prompt + reply], device=where)).logits[0, -1].detach()
        for token in set(reply):
            logits[token] -= presence + frequency * reply.count(token)
        reply.append(int(logits.argmax()))
    params = SamplingParams(8, presence_penalty=presence, frequency_penalty=frequency)
    assert tokens(Engine(model, **SMALL).generate([prompt], params)) == [reply] != greedy(model, [prompt], 8)


def test_min_p_follows_the_distribution_of_generate():
    logits, count = torch.randn(1, 12), 4000
    wanted = MinPLogitsWarper(0.3)(None, TemperatureLogitsWarper(1.5)(None, logits)).softmax(1)[0]
    request = Request(0, array("q", [1]), SamplingParams(temperature=1.5, min_p=0.3, seed=3), 0, set())
    drawn = sample(logits.expand(count, -1), [Span(request, 0, end, 0, 0) for end in range(count)])
    found = drawn.bincount(minlength=12) / count
    assert (wanted == 0).any() and ((found - wanted).abs() <= 4 * (wanted / count).sqrt()).all()


@DEVICES
def test_top_logprobs_are_the_models_own(where):
    model, prompts = HYBRID.model().to(where), draw(21, 14, 18)
    engine = tiny_engine(model, 12, 2, **SMALL)
    params = SamplingParams(12, logprobs=True, prompt_logprobs=True, logit_bias={5: 2.0})
    results = [engine.submit(prompt, params, top_logprobs=count) for count, prompt in enumerate(prompts, 1)]
    updates = drain(engine)
    assert engine.stats.preemptions > 0
    for count, (prompt, result) in enumerate(zip(prompts, results, strict=True), 1):
        ids = torch.tensor([prompt + result.token_ids[:-1]], device=where)
        values, indices = model(ids).logits[0].log_softmax(1).topk(count)
        found = result.prompt_top_logprobs + result.top_logprobs
        assert [list(top) for top in found] == indices.tolist()
        assert_near(torch.tensor([list(top.values()) for top in found]), values, 2e-5)
        own = [(update.logprob, update.top_logprobs) for update in updates if update.result is result]
        assert own == list(zip(result.logprobs, result.top_logprobs, strict=True))
    with pytest.raises(AttributeError):
        updates[0].text = "changed"


def test_a_chat_goes_through_the_template_and_ends_with_its_turn(engine):
    engine.model.generation_config.eos_token_id = 258
    engine, messages = Engine(engine.model, engine.tokenizer), [{"role": "user", "content": "Hi"}]
    chat, text = engine.generate([messages, "user: Hi<|end|>assistant: "], max_new_tokens=3, logit_bias={256: 99})
    assert (chat.token_ids, chat.finish_reason, text.token_ids) == ([256], "stop", [256] * 3)
    chat, text = engine.generate([messages, "user: Hi<|end|>assistant: "], max_new_tokens=3, logprobs=True)
    assert_near(torch.tensor(chat.logprobs), torch.tensor(text.logprobs), 1e-5)
    with pytest.raises(ValueError, match="the system message comes first"):
        engine.submit([*messages, {"role": "system", "content": "late"}])


def test_a_stream_holds_back_parts_of_characters_and_of_stop_strings():
    tokenizer = chat_tokenizer()
    stream = TextStream(tokenizer.backend_tokenizer, ["aab"], skip_special_tokens=True)
    stream.catch_up(tokenizer.encode("é🙂aaaxaa"))
    assert stream.pieces == ["", "é", "", "", "", "🙂", "", "", "a", "aax", "", ""] and not stream.has_stopped
    stream.catch_up(tokenizer.encode("é🙂aaaxaa<|end|>b"))
    assert "".join(stream.pieces) == "é🙂aaax" and stream.has_stopped


def test_a_bad_byte_takes_back_nothing_that_was_streamed():
    backend = Tokenizer(models.BPE({"<0xC3>": 0, "<0xA9>": 1, "▁a": 2}, []))
    spaces = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(spaces)
    stream = TextStream(backend, [], skip_special_tokens=True)
    stream.catch_up([0, 1, 0, 2, 2, 0, 1, 0])
    assert stream.pieces == ["", "é", "", "\ufffd a", " a", "", "é", ""]
    assert stream.whole_text() == "".join(stream.pieces) + "\ufffd"


def test_streamed_texts_add_up_to_the_whole_even_after_a_fault(engine):
    prompts, params = draw(9, 5, 12), SamplingParams(40, temperature=1, seed=1, ignore_eos=True)
    whole = [engine.generate([prompt], params)[0].text for prompt in prompts]
    stop = re.findall("[ -~]{2}", whole[1])[-1]
    results = [engine.submit(p, params, stream_text=True, stop=[stop] if p is prompts[1] else []) for p in prompts]
    fail_once(engine.model, 7)
    updates = []
    with pytest.raises(torch.OutOfMemoryError):
        while True:
            updates += engine.step()
    engine.cancel(results[2])
    updates += drain(engine)
    texts = ["".join(update.text for update in updates if update.result is result) for result in results]
    assert texts == [result.text for result in results]
    assert texts[:2] == [whole[0], whole[1].partition(stop)[0]] and results[2].finish_reason == "cancelled"


@DEVICES
def test_replies_match_their_grammars_even_after_a_fault(where):
    pytest.importorskip("llguidance")
    engine = Engine(HYBRID.model(vocab_size=260).to(where), chat_tokenizer(), **SMALL)
    pattern, options = r"(é|🙂){2}-\d{3}", {"temperature": 1, "seed": 0, "max_new_tokens": 40}
    records = engine.generate(["a"], n=4, json_schema=SCHEMA, **options)
    for result in records:
        record = json.loads(result.text)
        assert result.finish_reason == "stop" and isinstance(record["ok"], bool) and 3 <= record["size"] <= 40
    assert len({result.text for result in records}) > 1
    matched, again = engine.submit("b", regex=pattern, **options), engine.submit("a", json_schema=SCHEMA, **options)
    fail_once(engine.model, 5)
    with pytest.raises(torch.OutOfMemoryError):
        drain(engine)
    drain(engine)
    assert re.fullmatch(pattern, matched.text) and matched.finish_reason == "stop" and again.text == records[0].text
    for grammar in ({"regex": "("}, {"json_schema": {"type": "array", "uniqueItems": True}}):
        with pytest.raises(ValueError, match=f"`{next(iter(grammar))}` cannot be enforced"):
            engine.submit("a", **grammar)


def test_a_request_that_allows_no_token_ends_with_an_error(engine):
    stuck, other = engine.generate([{"prompt": "a", "stop_token_ids": range(260)}, "a"], min_new_tokens=128)
    assert stuck.finish_reason == "error" and "no token can follow" in stuck.error and len(other.token_ids) == 128


def test_bad_params_are_named(engine):
    for options in (
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"presence_penalty": float("nan")},
        {"frequency_penalty": "1"},
        {"logit_bias": {260: 1}},
        {"logit_bias": {"1": 1}},
        {"logit_bias": {1: float("inf")}},
        {"min_new_tokens": 129},
        {"min_new_tokens": 1, "stop": "a"},
        {"top_logprobs": 1},
        {"top_logprobs": 261, "logprobs": True},
        {"json_schema": "{}"},
        {"regex": "a", "json_schema": {}},
        {"regex": "a", "ignore_eos": True},
        {"params": {"top_k": 1}},
    ):
        with pytest.raises((TypeError, ValueError), match=f"`{next(iter(options))}`"):
            engine.submit("a", **options)
    with pytest.raises(ValueError, match="`stream_text`"):
        Engine(engine.model).submit([1], stream_text=True)
    assert not engine.busy
