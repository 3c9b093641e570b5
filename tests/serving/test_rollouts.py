"""The calls of a reinforcement-learning loop: new weights, new adapters, and lending memory."""

import re
import weakref
from types import SimpleNamespace

import pytest
import torch

from fla.evals.user_input import byte_tokenizer
from fla.serving import Engine
from fla.serving.pages import Capacity, default_prefill_chunk
from tests.serving.support import HYBRID, RECURRENT, SMALL, adapted, drain, draw, fused_step, greedy, tokens
from tests.support.cuda_graphs import watch_graphs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
DEVICES = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@DEVICES
@pytest.mark.parametrize("watch_model", [True, False])
def test_update_weights_copies_all_or_nothing(watch_model, where):
    model, trained, prompts = HYBRID.model().to(where), HYBRID.model(), draw(35)
    engine, weights = Engine(model, watch_model=watch_model, **SMALL), trained.state_dict()
    before = greedy(model, prompts, 4)
    for name, bad in (("nothing", torch.ones(1)), ("lm_head.weight", torch.ones(1)), ("lm_head.weight", [1])):
        with pytest.raises((TypeError, ValueError), match=name):
            engine.update_weights(weights | {name: bad})
    assert tokens(engine.generate(prompts, max_new_tokens=4)) == before
    engine.update_weights(weights.items())
    (result,) = engine.generate(prompts, max_new_tokens=4)
    assert result.cached_tokens == 0 and [result.token_ids] == greedy(trained, prompts, 4) != before


@DEVICES
def test_sleep_frees_the_pool_and_wake_continues(where, monkeypatch):
    watch_graphs(monkeypatch, where)
    model, prompts = HYBRID.model().to(where), draw(35, 6)
    engine, wanted = Engine(model, watch_model=False, **SMALL), greedy(model, prompts, 6)
    results = [engine.submit(prompt, max_new_tokens=6) for prompt in prompts]
    while not results[0].token_ids:
        engine.step()
    pool = weakref.ref(engine._runner.pool)
    engine.sleep()
    assert pool() is None and engine.stats.pool_bytes == engine.stats.graphs == 0
    for call in (engine.step, lambda: engine.submit([1]), lambda: engine.generate([[1]])):
        with pytest.raises(RuntimeError, match="asleep"):
            call()
    engine.wake()
    drain(engine)
    assert tokens(results) == wanted

    engine.sleep()
    fused_step(model.train())
    with pytest.raises(ValueError, match="training mode"):
        engine.wake()
    model.eval()
    engine.wake()
    assert tokens(engine.generate(prompts, max_new_tokens=6)) == greedy(model, prompts, 6) != wanted


@DEVICES
def test_adapters_can_be_replaced_and_unloaded(tmp_path, where, monkeypatch):
    watch_graphs(monkeypatch, where)
    model, prompts = RECURRENT.model().to(where), draw(22)
    engine = Engine(model, **SMALL)
    old, new, other = (greedy(adapted(model, tmp_path / name), prompts, 4) for name in ("old", "new", "other"))

    def answer(adapter):
        return tokens(engine.generate(prompts, max_new_tokens=4, adapter=adapter))

    engine.load_adapter("policy", tmp_path / "old")
    engine.load_adapter("other", tmp_path / "other")
    engine.submit([1], max_new_tokens=1, adapter="policy")
    with pytest.raises(ValueError, match="1 unfinished requests"):
        engine.unload_adapter("policy")
    drain(engine)
    with pytest.raises((OSError, ValueError), match="missing"):
        engine.load_adapter("policy", tmp_path / "missing", replace=True)
    assert answer("policy") == old
    (early,) = engine.prepare(prompts[0], max_new_tokens=4, adapter="policy")
    engine.load_adapter("policy", tmp_path / "new", replace=True)
    engine.enqueue(early)
    assert answer("policy") == [early.result.token_ids] == new != old
    engine.unload_adapter("policy")
    assert answer("other") == other and engine.adapters == ["other"]
    engine.unload_adapter("other")
    assert not engine._runner.adapters.factors
    with pytest.raises(ValueError, match="unknown"):
        engine.unload_adapter("other")


@DEVICES
def test_n_samples_read_their_prompt_once(where):
    model, prompts = HYBRID.model().to(where), draw(38, 7, 1)
    engine = Engine(model, **SMALL)
    assert tokens(engine.generate(prompts, n=4, max_new_tokens=3)) == [
        answer for answer in greedy(model, prompts, 3) for _ in range(4)
    ]
    assert engine.stats.prefilled_tokens == 38 + 7 + 1 + 3 * 3  # each further sample reads only the last token


@DEVICES
def test_states_in_16_bits_take_less_memory_and_round_a_little(where):
    model, prompts = HYBRID.model().to(where), draw(38, 7)
    exact, rounded = (Engine(model, state_dtype=dtype, **SMALL) for dtype in (None, torch.float16))
    assert rounded._runner.capacity.slot_bytes < exact._runner.capacity.slot_bytes
    found, wanted = (e.generate(prompts, max_new_tokens=6, logprobs=True)[0].logprobs for e in (rounded, exact))
    assert found != wanted and found == pytest.approx(wanted, abs=1e-2)


def test_a_gpus_defaults_follow_its_free_memory(monkeypatch):
    layout, gpu = SimpleNamespace(slot_bytes=20 * 2**20 - 8, paged_token_bytes=12288), torch.device("cuda")
    for gibibytes, running, chunk in ((78, 256, 8192), (10, 128, 2048), (1, 12, 2048)):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device, free=gibibytes * 2**30: (free, 2**37))
        capacity = Capacity.plan(layout, gpu, running=None, page_size=64, memory_bytes=None, prefix_bytes=None)
        assert (capacity.running, default_prefill_chunk(gpu)) == (running, chunk)
        assert capacity.bytes < 0.7 * gibibytes * 2**30
    assert Capacity.plan(layout, gpu, running=None, page_size=64, memory_bytes=2**35, prefix_bytes=None).running == 64
    engine = Engine(HYBRID.model())
    assert (engine.max_running, engine.prefill_chunk) == (64, 2048)


@pytest.mark.slow
def test_the_grpo_example_raises_the_reward(script):
    HYBRID.model(vocab_size=257).save_pretrained("start")
    byte_tokenizer().save_pretrained("start")
    printed = script("grpo.py --model start --output end --steps 12 --learning-rate 0.01 --max-new-tokens 4")
    rewards = [float(number) for number in re.findall(r"mean reward ([\d.]+)", printed)]
    assert len(rewards) == 12 and rewards[0] < 0.2 and rewards[-1] > 0.7
    reply = script("generate.py end --prompt ? --temperature 0 --max-new-tokens 3")
    assert re.fullmatch(r"\?[0-9]{3}\s*", reply)
    with pytest.raises(SystemExit, match="Cannot train start into start/config"):
        script("grpo.py --model start --output start/config.json")
