"""Many clients, some of which leave, stall or send nonsense; the limits; and an engine that fails."""

import gc
import json
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from fla.serving import Engine
from fla.serving.http import Limits, engine_thread
from fla.serving.request import Request
from tests.serving.http_support import fetch, metric, send, serving, wait_until
from tests.serving.support import HYBRID, RECURRENT, chat_tokenizer, check_accounts, draw, greedy

PATH = "/v1/completions"
ENDLESS = {"model": "tiny", "prompt": "a", "max_tokens": 10**6, "ignore_eos": True}
SHORT = ENDLESS | {"max_tokens": 2}


def small_engine(**options):
    return Engine(RECURRENT.model(vocab_size=260, num_hidden_layers=1), chat_tokenizer(), watch_model=False, **options)


def events(text):
    return [line.removeprefix("data: ") for line in text.split("\n\n") if line]


def live_requests():
    gc.collect()
    return sum(type(x) is Request for x in gc.get_objects())


@pytest.mark.parametrize(("clients", "count"), [(20, 120), pytest.param(200, 2000, marks=pytest.mark.slow)])
def test_every_request_ends_once_and_right_and_nothing_leaks(clients, count):
    model, tokenizer, rng = HYBRID.model(vocab_size=260), chat_tokenizer(), random.Random(0)
    prompts = draw(*[rng.randint(1, 20) for _ in range(30)])
    answers, before = greedy(model, prompts, 8), live_requests()
    engine = Engine(model, tokenizer, max_running=16, page_size=4, watch_model=False)
    kinds = rng.choices(["plain", "stream", "leave", "leave early", "bad"], [4, 4, 1, 1, 1], k=count)

    def run(number):
        kind, choice, new = kinds[number], number % len(prompts), 1 + number % 8
        body = SHORT | {"prompt": prompts[choice], "max_tokens": new, "temperature": 0, "stream": kind == "stream"}
        if kind == "bad":
            assert fetch(client, PATH, body | {"prompt": [999]})[0] == 400
        elif kind.startswith("leave"):
            with closing(send(client, PATH, body | {"max_tokens": 10**4, "stream": kind == "leave"})) as connection:
                assert kind == "leave early" or connection.getresponse().readline().startswith(b"data: ")
        else:
            status, text = fetch(client, PATH, body)
            *parts, done = events(text) if kind == "stream" else [text, "[DONE]"]
            choices = [json.loads(part)["choices"][0] for part in parts]
            assert (status, done) == (200, "[DONE]")
            assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["length"]
            wanted = tokenizer.decode(answers[choice][:new], skip_special_tokens=True)
            assert "".join(choice["text"] for choice in choices) == wanted

    with serving(engine, limits=Limits(max_length=2 * 10**4)) as client, ThreadPoolExecutor(clients) as pool:
        list(pool.map(run, range(count)))
        wait_until(lambda: metric(client, "fla_requests_total") == count and not engine.busy)
        counts = Counter(kinds)
        assert metric(client, 'fla_requests_total{status="200"}') == counts["plain"] + counts["stream"]
        assert metric(client, 'fla_requests_total{status="499"}') == counts["leave"] + counts["leave early"]
        assert metric(client, "fla_pending") == 0 and len(engine._scheduler.free_slots) == 16
        check_accounts(engine)
        engine.clear_prefix_cache()
        assert engine.stats.used_pages == 0 and live_requests() - before <= 2 * 16  # the last steps' spans remain


def test_under_load_a_stream_gets_the_same_text_in_larger_pieces(monkeypatch):
    texts = []
    with serving(small_engine()) as client:
        for seconds in (0, 1000):
            monkeypatch.setattr(engine_thread, "_SECONDS_PER_EVENT", seconds)
            body = ENDLESS | {"max_tokens": 30, "temperature": 0, "logprobs": 0, "stream": True}
            choices = [json.loads(part)["choices"][0] for part in events(fetch(client, PATH, body)[1])[:-1]]
            texts.append("".join(choice["text"] for choice in choices))
    assert [len(choice["logprobs"]["tokens"]) for choice in choices] in ([1, 29], [30]) and texts[0] == texts[1]


def test_a_full_server_refuses_at_once_and_a_client_that_stalls_holds_up_nobody():
    engine = small_engine(max_running=3)
    with serving(engine, limits=Limits(max_length=10**7, max_pending=3, max_body_bytes=500)) as client:
        with closing(send(client, PATH, ENDLESS | {"n": 2, "stream": True, "logprobs": 20})):  # it is never read
            wait_until(lambda: engine.stats.running == 2)
            assert fetch(client, PATH, SHORT)[0] == 200
            status, text = fetch(client, PATH, SHORT | {"n": 2})
            assert (status, json.loads(text)["error"]["type"]) == (429, "rate_limit_error")
        wait_until(lambda: not engine.busy)
        assert fetch(client, PATH, SHORT | {"n": 3})[0] == 200
        large = json.dumps(SHORT | {"prompt": "a" * 500})
        assert fetch(client, PATH, large)[0] == fetch(client, PATH, iter([large.encode()]))[0] == 413


@pytest.mark.parametrize(
    ("slow", "owner", "method"),
    [
        ({"prompt": [[5], "a"]}, "tokenizer", "encode"),
        ({"prompt": [5], "echo": True}, "tokenizer", "decode"),
        ({"prompt": [5], "regex": "a+"}, "_prompts", "_compile"),
    ],
    ids=["a text", "an echo", "a grammar"],
)
def test_a_request_that_is_slow_to_prepare_holds_up_nobody(monkeypatch, slow, owner, method):
    engine, has_begun, may_end = small_engine(), threading.Event(), threading.Event()
    real = getattr(getattr(engine, owner), method)

    def stalled(*args, **kwargs):
        has_begun.set()
        assert may_end.wait(20)
        return real(*args, **kwargs)

    with serving(engine) as client, ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(getattr(engine, owner), method, stalled)
        reply = pool.submit(fetch, client, PATH, SHORT | slow | {"ignore_eos": False})
        assert has_begun.wait(20) and fetch(client, PATH, SHORT | {"prompt": [5]})[0] == 200
        may_end.set()
        assert reply.result()[0] == 200


def test_a_failed_step_is_retried_and_a_lasting_fault_is_reported():
    engine, faults = small_engine(), threading.Semaphore(0)

    def sometimes(*_):
        if faults.acquire(blocking=False):
            raise torch.OutOfMemoryError

    engine.model.lm_head.register_forward_pre_hook(sometimes)
    engine.model.model.embeddings.weight.data[2] = torch.nan
    with serving(engine) as client:
        faults.release(2)
        assert fetch(client, PATH, SHORT | {"max_tokens": 1})[0] == 200
        faults.release(3)
        status, text = fetch(client, PATH, SHORT)
        assert status == 500 and "OutOfMemoryError" in text
        (event,) = events(fetch(client, PATH, SHORT | {"prompt": [2], "stream": True})[1])
        assert "not finite" in json.loads(event)["error"]["message"]
        assert fetch(client, PATH, SHORT | {"max_tokens": 1})[0] == fetch(client, "/health")[0] == 200
