"""Random arrivals and cancellations on a pool that is far too small."""

import random
from collections import Counter, defaultdict

import pytest

from fla.serving import QueueFull
from tests.serving.support import ALL_POOLS, check_accounts, draw, greedy, tiny_engine
from tests.support.cuda_graphs import watch_graphs

MOST_NEW = 12


@pytest.mark.parametrize(("count", "graphs"), [(2000, False), pytest.param(2000, True, marks=pytest.mark.slow)])
def test_every_request_ends_once_with_the_right_tokens(count, graphs, monkeypatch):
    if graphs:
        watch_graphs(monkeypatch)
    rng, model, beginnings = random.Random(0), ALL_POOLS.model(), draw(0, 8, 13)
    prompts = [rng.choice(beginnings) + end for end in draw(*[rng.randint(1, 9) for _ in range(100)], seed=1)]
    answers = greedy(model, prompts, MOST_NEW)
    engine = tiny_engine(model, 40, 4, max_running=16, prefill_chunk=48, page_size=4, max_queue=20)
    wanted, live, streams, ends, refusals = {}, {}, defaultdict(list), Counter(), 0
    while len(wanted) < count or engine.busy:
        for _ in range(min(rng.choice((0, 0, 1, 2, 9)), count - len(wanted))):
            choice, new, stop = rng.randrange(len(prompts)), rng.randint(0, MOST_NEW), rng.randrange(64)
            try:
                result = engine.submit(prompts[choice], max_new_tokens=new, stop_token_ids=[stop])
            except QueueFull:
                refusals += 1
                continue
            answer = answers[choice][:new]
            wanted[result.id] = (answer[: answer.index(stop) + 1], "stop") if stop in answer else (answer, "length")
            live[result.id] = result
        if live and rng.random() < 0.3:
            victim = rng.choice(list(live.values()))
            assert engine.cancel(victim) and not engine.cancel(victim)
            wanted[victim.id] = wanted[victim.id][0][: len(victim.token_ids)], "cancelled"
        for result, token, reason in engine.step():
            assert result.id in live
            streams[result.id] += [] if token is None else [token]
            if reason is not None:
                assert (streams[result.id], reason) == (result.token_ids, result.finish_reason) == wanted[result.id]
                ends[reason] += 1
                del live[result.id]
        check_accounts(engine)
    engine.clear_prefix_cache()
    stats = engine.stats
    assert not live and ends.total() == stats.finished == count
    assert stats.waiting == stats.running == stats.used_pages == stats.prefix_cache_bytes == 0
    assert min(*ends.values(), stats.preemptions, stats.prefix_hits, refusals) >= 50, (ends, stats, refusals)
