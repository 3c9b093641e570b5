"""The engine gives what a fresh one gives, after changes of its model, after faults, and from several threads."""

import json
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fla.runtime.checksum import checksum
from fla.serving import Engine
from fla.serving import engine as engine_file
from tests.serving.support import (
    HYBRID,
    RECURRENT,
    SCHEDULES,
    SMALL,
    Letters,
    adapted,
    drain,
    draw,
    fused_step,
    greedy,
    pack_prompts,
    tokens,
)
from tests.support.compare import assert_near
from tests.support.cuda_graphs import watch_graphs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
DEVICES = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
SCORED = {"max_new_tokens": 3, "logprobs": True}


CHANGES = {
    "fused optimiser": fused_step,
    "data": lambda model: model.model.layers[0].attn.v_proj.weight.data.neg_(),
    "state dict": lambda model: model.load_state_dict(HYBRID.model().state_dict()),
    "setting": lambda model: setattr(model.model.layers[0].attn, "allow_neg_eigval", True),
    "hook": lambda model: model.model.layers[0].mlp.register_forward_hook(lambda _, x, y: 9 * y),
}


def assert_as_fresh(result, model, prompt):
    (fresh,) = Engine(model, cuda_graphs=False, prefix_cache_bytes=0, **SMALL).generate([prompt], **SCORED)
    assert result.token_ids == fresh.token_ids
    assert_near(torch.tensor(result.logprobs), torch.tensor(fresh.logprobs), 1e-5)


@SCHEDULES
@pytest.mark.parametrize("is_busy", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize("change", CHANGES)
def test_no_snapshot_outlives_a_change_of_the_model(change, is_busy, where, packs, monkeypatch):
    if packs and where == "cpu":
        pack_prompts(monkeypatch)
    watch_graphs(monkeypatch, where)
    model, (prompt, other) = HYBRID.model().to(where), draw(35, 60)
    engine = Engine(model, **SMALL)
    engine.generate([prompt], max_new_tokens=1)
    if is_busy:  # this prompt is read partly by the old model
        running = engine.submit(other, max_new_tokens=2)
        engine.step()
    CHANGES[change](model)
    result = engine.submit(prompt, **SCORED)
    drain(engine)
    assert result.cached_tokens == 0 and (not is_busy or running.finish_reason == "length")
    assert_as_fresh(result, model, prompt)
    again, mixed = engine.generate([prompt, other], **SCORED)
    # Packed, `prompt` starts in the 4 tokens that `other` leaves of a step, so its chunks end at 4 and 20.
    assert (again.cached_tokens, mixed.cached_tokens) == (20 if packs and is_busy else 32, 0)
    assert_as_fresh(again, model, prompt)


def test_a_snapshot_from_weights_that_were_put_back_is_not_used():
    model, prompts = HYBRID.model(), draw(35)
    engine, weight = Engine(model, **SMALL), model.model.layers[0].attn.v_proj.weight
    for _ in range(2):
        weight.data.neg_()
        (result,) = engine.generate(prompts, **SCORED)
    assert_as_fresh(result, model, prompts[0])


def test_running_requests_never_replay_a_graph_of_replaced_weights(monkeypatch):
    watch_graphs(monkeypatch)
    model, prompts = RECURRENT.model(), draw(5)
    engine = Engine(model, **SMALL)
    result = engine.submit(prompts[0], max_new_tokens=6)
    engine.step()
    old = model.lm_head.weight.data, model.model.embeddings.weight.data
    model.load_state_dict({name: x.clone() for name, x in model.state_dict().items()}, assign=True)
    for x in old:
        x.fill_(torch.nan)  # as if their memory had been reused
    drain(engine)
    assert [result.token_ids] == greedy(model, prompts, 6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(150, 128), (71, 67), (5, 3), (4, 1, 2)], ids=str)
def test_the_checksum_sees_signs_and_places(shape, dtype):
    x = torch.randn(shape, dtype=dtype)
    last_negated = torch.cat([x[..., :-1], -x[..., -1:]], -1)
    variants = [x, -x, last_negated, x.nextafter(x + 1), x.flip(0)]
    sums = [int(checksum([torch.tensor(True), y], x.device)) for y in (x.clone(), *variants)]
    assert sums[0] == sums[1] and len(set(sums)) == len(variants)


def test_an_adapter_never_reaches_another_thread(tmp_path):
    model, prompts = RECURRENT.model(), draw(7)
    wanted, tuned = greedy(model, prompts, 3), greedy(adapted(model, tmp_path), prompts, 3)
    first, second, seen = Engine(model, **SMALL), Engine(model, **SMALL), []
    first.load_adapter("a", tmp_path)
    main = threading.current_thread()

    def meanwhile(*_):
        if threading.current_thread() is main and not seen:  # the adapter is hooked in now
            seen.append(pool.submit(greedy, model, prompts, 3).result())
            seen.append(pool.submit(second.generate, prompts, max_new_tokens=3))

    model.model.norm.register_forward_pre_hook(meanwhile)
    with ThreadPoolExecutor(1) as pool:
        assert tokens(first.generate(prompts, max_new_tokens=3, adapter="a")) == tuned != wanted
        assert seen[0] == tokens(seen[1].result()) == wanted


def test_threads_can_share_an_engine():
    model, prompts = HYBRID.model(), draw(20, 5, 9, 30, 3, 11)
    engine = Engine(model, **SMALL)

    def stream(prompt):
        result = engine.submit(prompt, max_new_tokens=5)
        while result.finish_reason is None:
            engine.step()
        return [result]

    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(stream, prompt) for prompt in prompts[:3]]
        calls += [pool.submit(engine.generate, [prompt], max_new_tokens=5) for prompt in prompts[3:]]
        assert [call.result(60)[0].token_ids for call in calls] == greedy(model, prompts, 5)


class InterruptAt:
    """Raises `KeyboardInterrupt` once, when the `visit`-th line of `files` is about to run."""

    def __init__(self, files, visit):
        self.files, self.remaining, self.lines = files, visit, []

    def __call__(self, frame, event, argument):
        if frame.f_code.co_filename not in self.files:
            return None
        if event == "line":
            self.lines.append((frame.f_code.co_filename, frame.f_lineno))
            self.remaining -= 1
            if self.remaining == -1:
                raise KeyboardInterrupt
        return self


@pytest.mark.parametrize("everywhere", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_interrupt_at_any_line_corrupts_no_request(everywhere):
    model, prompts = RECURRENT.model(num_hidden_layers=1), draw(5, 2)
    answers = greedy(model, prompts, 3)
    stop = Letters().decode(answers[1][1:2])
    answers[1] = answers[1][: answers[1].index(answers[1][1]) + 1]
    engine = Engine(model, Letters(), **SMALL)
    names = ("engine", "stepper", "results", "outputs")
    names += ("scheduler", "prefix_cache", "pages", "prompts", "model_watch") if everywhere else ()
    files = {engine_file.__file__.replace("engine.py", f"{name}.py") for name in names}

    def run(tracer):
        engine.clear_prefix_cache()
        options = {"prompt_logprobs": True, "hidden_states": True, **SCORED}
        results = [engine.submit(prompts[0], stop="~~", **options), engine.submit(prompts[1], stop=stop, **options)]
        updates, outer = [], sys.gettrace()
        while engine.busy:
            sys.settrace(tracer if tracer.remaining >= 0 else outer)
            try:
                updates += engine.step()
            except KeyboardInterrupt:
                assert tracer.remaining == -1
            finally:
                sys.settrace(outer)
        for result, prompt, answer, reason in zip(results, prompts, answers, ("length", "stop"), strict=True):
            own = [update[1:] for update in updates if update.result is result]
            assert own == [*((token, None) for token in answer[:-1]), (answer[-1], reason)], tracer.lines[-1]
            assert (result.token_ids, result.finish_reason, len(result.logprobs)) == (answer, reason, len(answer))
            assert len(result.hidden_states) - len(answer) == len(result.prompt_logprobs) == len(prompt) - 1
        assert results[0].text == Letters().decode(answers[0])

    run(InterruptAt(files, 10**9))
    run(whole := InterruptAt(files, 10**9))
    visits = {line: visit for visit, line in enumerate(whole.lines)}  # the last visit of each line
    firsts = {line: visit for visit, line in reversed(list(enumerate(whole.lines)))} if everywhere else {}
    assert len(visits) > 60
    for visit in {*visits.values(), *firsts.values()}:
        run(InterruptAt(files, visit))
    assert engine.stats.finished == engine.submit([1]).id and len(engine._scheduler.free_slots) == 3


@pytest.mark.parametrize(("error", "failures"), [(KeyboardInterrupt, 3), (OSError, 1), (OSError, 10**9)])
def test_a_tokenizer_that_fails(error, failures):
    class Failing(Letters):
        def decode(self, ids, skip_special_tokens=False):
            if ids == wanted[0] and calls["failed"] < failures:
                calls["failed"] += 1
                raise error("broken")
            return super().decode(ids)

    model, prompts, calls = HYBRID.model(), draw(5, 9), Counter()
    engine, wanted = Engine(model, Failing(), **SMALL), greedy(model, prompts, 3)
    results = [engine.submit(prompt, max_new_tokens=3, stop="~~") for prompt in prompts]
    while engine.busy:
        try:
            calls["ends"] += sum(update.finish_reason is not None for update in engine.step())
        except error:
            calls["raised"] += 1
    assert tokens(results) == wanted and calls["ends"] == 2
    if failures > 3:
        assert (results[0].finish_reason, calls["raised"]) == ("error", 1) and "broken" in results[0].error
    else:
        assert (results[0].finish_reason, calls["raised"]) == ("length", failures)


@DEVICES
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_request_with_nan_logits_ends_with_an_error(temperature, where):
    model, prompts = HYBRID.model().to(where), draw(6)
    model.model.embeddings.weight.data[2] = torch.nan
    requests = [{"prompt": [5, 2, 7], "temperature": temperature}, *prompts]
    bad, good = Engine(model, **SMALL).generate(requests, max_new_tokens=4)
    assert (bad.token_ids, bad.finish_reason) == ([], "error") and "not finite after 3 tokens" in bad.error
    assert [good.token_ids] == greedy(model, prompts, 4) and good.error is None


def test_a_bad_adapter_file_is_named_with_its_field(tmp_path):
    model, prompts, file = RECURRENT.model(), draw(5), tmp_path / "adapter_config.json"
    engine, wanted = Engine(model, **SMALL), greedy(adapted(model, tmp_path), prompts, 3)
    good = json.loads(file.read_text())
    texts = [("", "not valid JSON"), ("[]", "JSON object")]
    texts += [(json.dumps({key: value for key, value in good.items() if key != "lora_alpha"}), "`lora_alpha`")]
    fields = [("lora_alpha", "8"), ("lora_alpha", float("nan")), ("use_rslora", "no"), ("use_future_trick", True)]
    fields += [("alpha_pattern", {"(": 1}), ("alpha_pattern", {"q_proj": None}), ("alpha_pattern", [1])]
    for text, cause in [*texts, *((json.dumps(good | {name: value}), f"`{name}") for name, value in fields)]:
        file.write_text(text)
        with pytest.raises(ValueError, match=cause) as caught:
            engine.load_adapter("a", tmp_path)
        assert str(file) in str(caught.value)
    file.write_text(json.dumps(good | {"use_future_trick": False}), encoding="utf-8-sig")
    engine.load_adapter("a", tmp_path)
    assert tokens(engine.generate(prompts, max_new_tokens=3, adapter="a")) == wanted
    (tmp_path / "adapter_model.safetensors").write_bytes(b"half")
    with pytest.raises(ValueError, match=r"adapter_model\.safetensors is truncated"):
        engine.load_adapter("b", tmp_path)


def test_huge_sizes_start_or_are_refused():
    model, prompts = HYBRID.model(), draw(20)
    engine = Engine(model, prefill_chunk=sys.maxsize, max_queue=sys.maxsize)
    assert tokens(engine.generate(prompts, max_new_tokens=2, top_k=sys.maxsize)) == greedy(model, prompts, 2)
    for name in ("max_running", "page_size", "memory_bytes", "prefix_cache_bytes"):
        with pytest.raises(ValueError, match=f"`{name}`"):
            Engine(model, prefill_chunk=sys.maxsize, **{name: sys.maxsize})


def test_n_samples_are_independent_of_those_of_the_next_seed():
    engine, options = Engine(RECURRENT.model()), {"temperature": 2, "max_new_tokens": 8}
    first, second = (tokens(engine.generate([[5, 6]], n=8, seed=seed, **options)) for seed in (0, 1))
    assert len({tuple(sample) for sample in first + second}) == 16
    pairs = tokens(engine.generate([[5, 6], [5, 6]], n=2, seed=0, **options))
    assert pairs == first[:2] + second[:2]  # prompt i has the seed `seed + i`
    assert tokens(engine.generate([[5, 6]], seed=0, stream=3, **options)) == first[3:4]
    with pytest.raises(ValueError, match="`n`"):
        engine.generate([[5]], n=0)


@DEVICES
@pytest.mark.parametrize("ending", ["length", "stop", "rewritten"])
def test_a_chats_next_turn_reuses_all_that_it_can(ending, where):
    model = HYBRID.model().to(where)
    engine, chats = Engine(model, **SMALL), draw(21, 22, 23, 24)
    for turn in range(3):
        wanted = greedy(model, chats, 5)
        stops = [answer[2:3] if ending == "stop" else [] for answer in wanted]
        wanted = [row[: row.index(stop[0]) + 1] if stop else row for row, stop in zip(wanted, stops, strict=True)]
        requests = [{"prompt": chat, "stop_token_ids": stop} for chat, stop in zip(chats, stops, strict=True)]
        results = engine.generate(requests, max_new_tokens=5)
        assert tokens(results) == wanted
        for result, chat in (
            zip(results, chats, strict=True) if turn else ()
        ):  # only a length limit leaves a token unread
            assert result.cached_tokens == len(chat) - 3 - {"length": 1, "stop": 0, "rewritten": 2}[ending]
        replies = [[1, 1]] * 4 if ending == "rewritten" else wanted
        chats = [
            chat + reply + new for chat, reply, new in zip(chats, replies, draw(3, 3, 3, 3, seed=turn), strict=True)
        ]


@pytest.mark.parametrize(("users", "first", "reply", "added"), [(8, 300, 50, 30), (80, 20, 2, 3)])
def test_interleaved_chats_reuse_their_history_with_the_defaults(users, first, reply, added):
    """Eight users at a time have a turn, so each waits for all the others."""
    engine, chats = Engine(HYBRID.model(), watch_model=False), draw(*[first] * users)
    reused = possible = 0
    for turn in range(5):
        for start in range(0, users, 8):
            group = chats[start : start + 8]
            results = engine.generate(group, max_new_tokens=reply, ignore_eos=True)
            for chat, result, new in zip(group, results, draw(*[added] * 8, seed=turn), strict=True):
                reused += result.cached_tokens
                possible += len(chat) - added if turn else 0
                chat += result.token_ids + new
    assert reused >= 0.9 * possible, reused / possible
