"""An engine that speculates gives what one that does not gives."""

import copy
import random

import pytest
import torch

from fla.serving import Engine, Speculation
from tests.models import case as zoo
from tests.serving.support import (
    ALL_POOLS,
    HYBRID,
    RECURRENT,
    SCHEDULES,
    SMALL,
    Letters,
    adapted,
    check_accounts,
    drain,
    draw,
    each,
    greedy,
    pack_prompts,
    tiny_engine,
    tokens,
)
from tests.support.compare import assert_near
from tests.support.cuda_graphs import watch_graphs
from tests.support.drafters import draft_of, qwen_with_mtp

DEVICES = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@SCHEDULES
@pytest.mark.parametrize("drafter", ["lookup", pytest.param("model", marks=pytest.mark.slow), "mtp"])
def test_tokens_and_scores_are_unchanged_cold_and_warm(drafter, where, packs, monkeypatch, tmp_path):
    if packs and where == "cpu":
        pack_prompts(monkeypatch)
    graphs = watch_graphs(monkeypatch, where)
    model = (qwen_with_mtp(tmp_path)[0] if drafter == "mtp" else ALL_POOLS.model(vocab_size=6)).to(where)
    prompts = [[token % 6 for token in prompt] for prompt in draw(1, 37, 5, 18)]
    requests = [{"prompt": prompt, "max_new_tokens": 11 + 3 * index} for index, prompt in enumerate(prompts)]
    requests[2] |= {"temperature": 0.7, "top_p": 0.9, "seed": 1}
    options = {"logprobs": True, "top_logprobs": 2}
    wanted = Engine(model, cuda_graphs=False, **SMALL).generate(requests, **options)
    engine = Engine(model, speculation=Speculation(draft_of(model) if drafter == "model" else drafter, 2), **SMALL)
    # Packed, the longest prompt starts in what two others leave of a step, so its chunks end at 8 and 24.
    for cached in (0, 24 if packs else 32):
        results = engine.generate(requests, **options)
        assert tokens(results) == tokens(wanted) and results[1].cached_tokens == cached
        for result, plain in zip(results, wanted, strict=True):
            assert_near(torch.tensor(result.logprobs), torch.tensor(plain.logprobs), 1e-4)
            assert [list(top) for top in result.top_logprobs] == [list(top) for top in plain.top_logprobs]
    assert 0 < engine.stats.accepted_drafts < engine.stats.drafted_tokens
    assert graphs.replays > 10 and engine._runner.decodes.graphs.refusal is None
    # In float32 a window's prefill takes SDPA, which reads the lengths on the host.
    assert graphs.refusals == (where == "cuda" and drafter != "mtp")


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["model", "mtp"])
def test_drafters_on_the_fused_step(drafter, kernel_device, tmp_path):
    model, (prompt,) = qwen_with_mtp(tmp_path)[0].to(kernel_device, torch.float16), [[5, 6, 7]]
    engine = Engine(
        model, speculation=Speculation(draft_of(model) if drafter == "model" else drafter, 2), max_running=1
    )
    (result,) = engine.generate([prompt], max_new_tokens=7, logprobs=True, progress=False)
    ids = torch.tensor([prompt + result.token_ids])
    logprobs = model.cpu().double()(ids).logits[0, 2:-1].log_softmax(1)
    for wanted in (logprobs.gather(1, ids[0, 3:, None])[:, 0], logprobs.amax(1)):
        assert result.logprobs == pytest.approx(wanted.tolist(), abs=0.02)
    assert engine.stats.accepted_drafts > 0 or drafter == "mtp"


@each(zoo.table(), lambda case: case.name not in ("mamba2", "rwkv7"))
def test_every_type_verifies_and_drafts(case):
    model, prompts = case.model(), draw(13, 2)
    engine = Engine(model, speculation=Speculation(draft_of(model), 2), **SMALL)
    assert tokens(engine.generate(prompts, max_new_tokens=9)) == greedy(model, prompts, 9)


@DEVICES
@pytest.mark.parametrize("ending", ["length", "stop", "string"])
def test_right_drafts_save_steps_and_a_chats_next_turn_reuses_the_reply(ending, where):
    model, (prompt,) = HYBRID.model().to(where), draw(9)
    engine = Engine(model, Letters(), speculation=Speculation(copy.deepcopy(model)), **SMALL)
    (answer,) = greedy(model, [prompt], 14)
    end = 14 if ending == "length" else answer.index(answer[8]) + 1
    stop = {"length": {}, "stop": {"stop_token_ids": answer[8:9]}, "string": {"stop": Letters().decode(answer[8:9])}}
    result = engine.submit(prompt, max_new_tokens=14, **stop[ending])
    assert [update.token_id for update in drain(engine)] == answer[:end]
    assert engine.stats.drafted_tokens == 4 * -(-(end - 1) // 5)
    chat = prompt + result.token_ids + [5, 6]
    (turn,) = engine.generate([chat], max_new_tokens=4)
    assert [turn.token_ids] == greedy(model, [chat], 4)
    # Only the host sees a stop string, by when the state has read on.
    assert turn.cached_tokens == {"length": 9 + 13, "stop": 9 + end, "string": 9}[ending]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_adapters_rules_cancellations_and_preemption(tmp_path):
    rng, model, prompts = random.Random(0), ALL_POOLS.model(), draw(9, 3, 14, 6, 11)
    kinds = [{}, {}, {"adapter": "a"}, {"repetition_penalty": 1.5}, {"temperature": 0.5, "seed": 2}]
    requests = [{"prompt": prompt, "max_new_tokens": 16} | kind for prompt, kind in zip(prompts, kinds, strict=True)]
    speculation = Speculation(draft_of(model), 3, max_requests=3)
    sizes = {"max_running": 4, "prefill_chunk": 16, "page_size": 4}
    plain, engine = Engine(model, **sizes), tiny_engine(model, 18, 3, speculation=speculation, **sizes)
    adapted(model, tmp_path)
    plain.load_adapter("a", tmp_path)
    engine.load_adapter("a", tmp_path)
    answers, submitted = tokens(plain.generate(requests)), []
    while len(submitted) < 24 or engine.busy:
        if len(submitted) < 24 and rng.random() < 0.35:
            choice = rng.randrange(len(requests))
            submitted.append((engine.submit(**requests[choice]), answers[choice]))
        if submitted and rng.random() < 0.1:
            engine.cancel(rng.choice(submitted[-4:])[0])
        engine.step()
        check_accounts(engine)
    for result, answer in submitted:
        assert result.token_ids == (answer if result.finish_reason == "length" else answer[: len(result.token_ids)])
    assert min(engine.stats.preemptions, engine.stats.accepted_drafts, engine.stats.prefix_hits) > 0


def test_refusals():
    model = RECURRENT.model()
    for make, error, cause in (
        (lambda: Speculation("ngram"), TypeError, "`drafter` must be"),
        (lambda: Speculation(tokens=8), ValueError, "at most 7"),
        (lambda: "lookup", TypeError, "`speculation` must be"),
        (lambda: Speculation("mtp"), ValueError, "no MTP head"),
        (lambda: Speculation(RECURRENT.model(vocab_size=9)), ValueError, "vocabulary size"),
        (lambda: Speculation(RECURRENT.model().train()), ValueError, "`drafter` is in training mode"),
    ):
        with pytest.raises(error, match=cause):
            Engine(model, speculation=make())
    assert tiny_engine(HYBRID.model(), 5, 0, speculation=Speculation(), **SMALL).max_length == 5 * 4 - 5
