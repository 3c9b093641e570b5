"""Graph decoding. On the CPU a stand-in for the capture repeats the step's recorded operators."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch

from fla.models.utils import Cache
from fla.ops.core.recurrence import Recurrence
from fla.runtime import token_loop
from fla.runtime.cuda_graph import Capture, HostTraffic, StepResult, capture
from fla.runtime.decode_runner import DecodeRunner, SlotCall
from fla.state.batch import Batch
from fla.state.layer_cache import FLALayer
from fla.state.pool import StateLayout, StatePool
from fla.state.slots import SlotBatch
from tests.support.compare import assert_near
from tests.support.cuda_graphs import watch_graphs
from tests.support.tiny_models import OLD_CACHE_KEYWORD, SOFTMAX, left_mask, tiny_model, tokens
from tests.support.tolerances import EXACT

pytestmark = OLD_CACHE_KEYWORD
SCORED = {"return_dict_in_generate": True, "output_logits": True}


def assert_as_eager(model, prompt, new=6, **options):
    eager = model.generate(prompt, max_new_tokens=new, disable_compile=True, **SCORED, **options)
    replayed = model.generate(prompt, max_new_tokens=new, **SCORED, **options)
    assert_near(torch.stack(replayed.logits), torch.stack(eager.logits), EXACT)
    assert torch.equal(replayed.sequences, eager.sequences)
    return replayed, eager


@pytest.mark.parametrize("variant", ["recurrent", "hybrid", "attnres"])
def test_one_capture_serves_later_calls(graphs, variant):
    model = graphs.model(variant)
    assert_as_eager(model, graphs.tokens(2, 12), 14, attention_mask=left_mask([3, 12], 12, graphs.device))
    assert_as_eager(model, graphs.tokens(2, 5), 14)
    assert (graphs.captures, graphs.replays) == (1, 2 * 13 - 1)


def test_the_kernels_step_the_buffers_in_place(graphs, kernel_device):
    model = graphs.model(attn={"layers": [1], **SOFTMAX, "window_size": 4})
    assert_as_eager(model, graphs.tokens(2, 3), 4, attention_mask=left_mask([1, 3], 3, graphs.device))
    assert graphs.replays == 2


def test_returned_cache_outlives_the_next_call(graphs):
    model = graphs.model("hybrid")
    replayed, eager = assert_as_eager(
        model, graphs.tokens(2, 6), 12, attention_mask=left_mask([2, 6], 6, graphs.device)
    )
    model.generate(graphs.tokens(2, 6), max_new_tokens=4)
    more = graphs.tokens(2, 3)
    with torch.no_grad():
        ours, theirs = (model(more, past_key_values=out.past_key_values).logits for out in (replayed, eager))
    assert replayed.past_key_values.get_seq_length() == 6 + 11 + 3
    assert_near(ours, theirs, EXACT)


def test_history_outgrows_its_buffer_and_then_fills_a_window(graphs, monkeypatch):
    monkeypatch.setattr(token_loop, "_HEADROOM", 1)
    model = graphs.model(attn={"layers": [1], "window_size": 262, **SOFTMAX})
    assert_as_eager(model, graphs.tokens(1, 250), 20)
    assert graphs.captures == 2


def test_a_layer_without_a_mixer_needs_no_state(graphs):
    assert_as_eager(graphs.model(layer_overrides={"layers": [0], "mixer": None}), graphs.tokens(2, 4))
    assert graphs.replays == 4


def test_beams(graphs):
    mask = left_mask([2, 6], 6, graphs.device)
    assert_as_eager(graphs.model("hybrid"), graphs.tokens(2, 6), 10, num_beams=3, attention_mask=mask)
    assert (graphs.captures, graphs.replays) == (1, 8)


def test_weights_changed_in_place_keep_the_graph_and_replaced_ones_do_not(graphs):
    model, prompt = graphs.model(), graphs.tokens(1, 4)
    mixer = model.model.layers[0].attn
    assert_as_eager(model, prompt)
    mixer.o_proj.weight.data.mul_(2)
    assert_as_eager(model, prompt)
    assert graphs.captures == 1
    changes = [
        lambda: setattr(mixer.v_proj.weight, "data", -mixer.v_proj.weight.data),
        lambda: setattr(mixer, "q_proj", torch.nn.Linear(64, mixer.key_dim, device=graphs.device).eval()),
        lambda: setattr(mixer, "allow_neg_eigval", True),
    ]
    for number, change in enumerate(changes):
        change()
        assert_as_eager(model, prompt)
        assert graphs.captures == 2 + number


def test_adapters_never_meet_a_stale_graph(graphs):
    peft = pytest.importorskip("peft")
    model, prompt = graphs.model(), graphs.tokens(1, 4)
    assert_as_eager(model, prompt)
    lora = {"target_modules": ["v_proj", "down_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**lora))
    adapted.add_adapter("other", peft.LoraConfig(**lora))
    assert_as_eager(adapted.eval(), prompt)
    adapted.set_adapter("other")
    assert_as_eager(adapted, prompt)
    with adapted.disable_adapter():
        assert_as_eager(adapted, prompt)
    assert graphs.captures == 4


def test_hooks_fire_at_every_step_even_if_added_midway(graphs):
    model, calls = graphs.model(), []

    def add_hook(input_ids, scores):
        if input_ids.shape[1] == 7:
            model.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1))
        return scores

    prompt = graphs.tokens(1, 4)
    plain = model.generate(prompt, max_new_tokens=8)
    assert torch.equal(model.generate(prompt, max_new_tokens=8, logits_processor=[add_hook]), plain)
    assert len(calls) == 4
    model.generate(prompt, max_new_tokens=8)
    assert len(calls) == 4 + 8


def test_what_a_graph_cannot_do_runs_eagerly(graphs):
    model, prompt = graphs.model(), graphs.tokens(1, 4)
    model.generate(prompt, max_new_tokens=3, disable_compile=True)
    model.generate(prompt, max_new_tokens=3, past_key_values=Cache(offloading=True))
    output = model.generate(prompt, max_new_tokens=3, return_dict_in_generate=True, output_hidden_states=True)
    model.gradient_checkpointing_enable()
    model.train().generate(prompt, max_new_tokens=3)
    assert [len(states) for states in output.hidden_states] == [3, 3, 3]
    assert graphs.captures == 0


def test_training_mode_and_a_wrapper_around_the_whole_model_keep_the_graph(graphs):
    model, calls = graphs.model().train(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    assert_as_eager(model, graphs.tokens(1, 4))
    assert (graphs.captures, len(calls)) == (1, 2 * 6)


def test_inference_mode_and_autocast_get_their_own_graphs(graphs):
    model, prompt = graphs.model(), graphs.tokens(1, 4)
    with torch.inference_mode():
        assert_as_eager(model, prompt)
    assert_as_eager(model, prompt)
    for _ in range(2):
        with torch.autocast(graphs.device, torch.bfloat16):
            assert_as_eager(model, prompt)
    assert graphs.captures == 3


def test_interrupted_generate_restores_the_cache(graphs):
    model, prompt, cache = graphs.model("hybrid"), graphs.tokens(1, 9), Cache()
    with torch.no_grad():
        model(prompt[:, :5], past_key_values=cache)

    def interrupt(input_ids, scores):
        if input_ids.shape[1] == 13:
            assert copy.deepcopy(cache).get_seq_length() == 13
        if input_ids.shape[1] == 15:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        model.generate(prompt, past_key_values=cache, max_new_tokens=9, logits_processor=[interrupt])
    assert cache.get_seq_length() == 5
    resumed = model.generate(prompt, past_key_values=cache, max_new_tokens=9)
    assert torch.equal(resumed, model.generate(prompt, max_new_tokens=9, disable_compile=True))


def test_threads_do_not_share_a_graph(graphs):
    model, prompts, results = graphs.model(), [graphs.tokens(1, 4) for _ in range(2)], {}
    expected = [model.generate(prompt, max_new_tokens=8) for prompt in prompts]
    barrier = threading.Barrier(2, timeout=60)

    def in_step(input_ids, scores):
        barrier.wait()
        return scores

    def run(index):
        results[index] = model.generate(prompts[index], max_new_tokens=8, logits_processor=[in_step])

    threads = [threading.Thread(target=run, args=(index,)) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(torch.equal(results[index], expected[index]) for index in range(2))


def test_graphs_stay_out_of_copies_and_can_be_released(graphs):
    model, prompt = graphs.model(), graphs.tokens(1, 4)
    expected = model.generate(prompt, max_new_tokens=4)
    assert torch.equal(pickle.loads(pickle.dumps(model)).generate(prompt, max_new_tokens=4), expected)
    model.release_decode_graphs()
    model.generate(prompt, max_new_tokens=4)
    assert graphs.captures == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_host_traffic_is_noticed(mode):
    on_the_device = {
        "index": lambda x: x[x],
        "where": lambda x: torch.where(x > 1, x, 0),
        "repeat": lambda x: x.repeat_interleave(2),
        "write": lambda x: x.index_put((x,), x),
        "fill": lambda x: x.__setitem__(x > 1, 0),
    }
    on_the_host = {
        "mask": lambda x: x[x > 1],
        "int": lambda x: int(x[1]),
        "bool": lambda x: bool(x[1]),
        "nonzero": lambda x: torch.where(x > 1),
        "repeat by counts": lambda x: x.repeat_interleave(x),
        "masked write": lambda x: x.__setitem__(x > 1, x[:2].clone()),
        "to": lambda x: x.to("meta"),
        "type_as": lambda x: x.type_as(x.new_empty(1, device="meta")),
    }
    for name, step in (on_the_device | on_the_host).items():
        x = torch.arange(4)
        with mode(), HostTraffic() as traffic:
            step(x)
        assert bool(traffic.found) == (name in on_the_host), name


@pytest.mark.gpu
def test_a_step_that_needs_the_host_warns_and_runs_eagerly(monkeypatch):
    model = tiny_model(head_dim=64).cuda()
    layer_class = type(model.model.layers[0].attn)
    mix = layer_class.mix
    monkeypatch.setattr(layer_class, "mix", lambda self, x, state: mix(self, x, state) / x.abs().max().item())
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        assert_as_eager(model, tokens(1, 4, "cuda"))


@pytest.mark.gpu
def test_a_recurrence_without_its_kernel_warns_and_runs_eagerly():
    with pytest.warns(UserWarning, match="has no kernel"):
        assert_as_eager(tiny_model().to("cuda", torch.float64), tokens(1, 4, "cuda"))


@pytest.mark.gpu
def test_another_thread_can_sample_during_a_capture():
    x, drawn = torch.ones(4, device="cuda"), []
    expected = [torch.rand_like(x) for _ in range(2)]
    torch.manual_seed(0)

    def step():
        thread = threading.Thread(target=lambda: drawn.append(torch.rand_like(x)))
        thread.start()
        thread.join()
        return StepResult(2 * x)

    replay = capture(step, x.device).replay
    x.fill_(3)
    assert replay().tolist() == [6] * 4
    assert torch.equal(torch.stack(drawn), torch.stack(expected))


def test_a_dropped_model_frees_its_graphs(graphs, monkeypatch):
    pools, build = [], StatePool.__init__
    monkeypatch.setattr(
        StatePool, "__init__", lambda pool, *sizes: pools.append(weakref.ref(pool)) or build(pool, *sizes)
    )
    model = graphs.model()
    model.generate(graphs.tokens(1, 4), max_new_tokens=4)
    gc.collect()
    assert [pool() is not None for pool in pools] == [True]
    del model
    gc.collect()
    assert pools[0]() is None


def test_a_refused_capture_warns_once_and_the_steps_run_eagerly(monkeypatch):
    counts = watch_graphs(monkeypatch, stand_in=lambda step, *_: Capture(step().output, None, "some operator"))
    with pytest.warns(UserWarning, match="without a CUDA graph.*some operator") as caught:
        assert_as_eager(tiny_model("hybrid"), tokens(2, 4))
    assert (sum("CUDA graph" in str(warning.message) for warning in caught), counts.refusals) == (1, 1)


def test_a_cache_that_starts_late_decodes_as_without_a_graph(graphs):
    """Its positions count tokens whose keys it never got."""
    model, prompt = graphs.model(attn={"layers": [1], **SOFTMAX}), graphs.tokens(1, 9)
    replayed, eager = (
        model.generate(prompt, past_key_values=Cache(5), max_new_tokens=4, disable_compile=off, **SCORED).logits
        for off in (False, True)
    )
    assert_near(torch.stack(replayed), torch.stack(eager), EXACT)


def test_the_runner_needs_only_a_step_function_and_a_pool(graphs):
    """A running sum, without any of the library's models."""
    total = Recurrence(lambda x, initial_state, **_: (initial_state[:, None] + x, initial_state + x[:, 0]))
    layer = FLALayer()
    layer.update(recurrent_state=torch.zeros(1, 1, device=graphs.device))
    layout = StateLayout([layer])
    pool, slots = StatePool(layout, 3), torch.tensor([2, 0], device=graphs.device)
    for slot in range(3):
        pool.fill(slot, layout.slot)
    where = SlotBatch(Batch(2, 1), torch.zeros_like(slots), 0, slots, slots)
    runner = DecodeRunner(pool, slots.device)

    def forward(ids, batch, states):
        return states.open_layer(0, batch, True).recur(total, ids[..., None].float())

    with torch.no_grad():
        for step in ([[1], [10]], [[2], [20]], [[3], [30]]):
            output = runner.run("key", slots.new_tensor(step), lambda ids: SlotCall(forward, ids, where))
    assert output.flatten().tolist() == [6, 60] and graphs.replays == 2
    assert pool.states[0]["recurrent_state"].flatten().tolist() == [60, 0, 6]
