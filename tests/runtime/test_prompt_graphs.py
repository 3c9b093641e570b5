"""Prompts that replay a graph of a padded length, against the ordinary pass."""

from contextlib import nullcontext

import pytest
import torch

from fla.layers import GatedDeltaNet
from fla.models.utils import Cache
from fla.ops.core.custom_op import inlined_ops
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.runtime import cuda_graph, prompt_graphs
from fla.utils.tree import tensors_in
from tests.models import case as zoo
from tests.runtime.support import HAS_MTP, SCORED, Collect, assert_same_outputs
from tests.support.compare import assert_near
from tests.support.cuda_graphs import Recording, rerun_python, watch_graphs
from tests.support.drafters import draft_of, qwen_with_mtp
from tests.support.tiny_models import OLD_CACHE_KEYWORD, left_mask, tiny_model, tokens
from tests.support.tolerances import MODEL_BFLOAT16

pytestmark = OLD_CACHE_KEYWORD
IN_PYTHON = {"no_repeat_ngram_size": 50}  # keeps transformers' loop


@pytest.fixture
def prompts(graphs, monkeypatch):
    monkeypatch.setattr(prompt_graphs, "_MOST_SEQUENCES", 8)
    return graphs.prompts


def exact_model(graphs):
    """On a GPU, float32 attention reads the lengths on the host."""
    return graphs.model("hybrid" if graphs.device == "cpu" else "recurrent")


def both(model, prompt, new=3, **options):
    return [
        model.generate(prompt, max_new_tokens=new, disable_compile=off, **SCORED, **options) for off in (False, True)
    ]


def describe(cache):
    return [(x.seen, x.window, x.lengths is None, [t.shape for t in tensors_in(x.state)]) for x in cache.layers]


@pytest.mark.parametrize("loop", [{}, IN_PYTHON], ids=["device", "transformers"])
def test_one_graph_serves_a_range_of_lengths_and_any_padding(graphs, prompts, loop):
    model = exact_model(graphs)
    holes = torch.tensor([[1, 1, 0, 1, 1, 1], [1, 1, 1, 0, 0, 0]], device=graphs.device)
    calls = [(64, None), (1, None), (5, None), (20, left_mask([20, 3], 20, graphs.device)), (6, holes), (65, None)]
    outputs = [both(model, graphs.tokens(2, length), 1, attention_mask=mask, **loop) for length, mask in calls]
    assert vars(prompts) == {"captures": 2, "refusals": 0, "replays": 4}
    for ours, theirs in outputs:  # after all calls, since a cache must not share the graph's memory
        assert describe(ours.past_key_values) == describe(theirs.past_key_values)
        assert_same_outputs(model, ours, theirs)


@pytest.mark.gpu
def test_a_hybrid_in_bfloat16(monkeypatch):
    graphs = watch_graphs(monkeypatch, "cuda")
    model = tiny_model("hybrid", head_dim=64, initializer_range=0.05).to("cuda", torch.bfloat16)
    for length in (40, 5, 64):
        prompt, mask = tokens(2, length, "cuda"), left_mask([length, 3], length, "cuda")
        ours, theirs = both(model, prompt, 1, attention_mask=mask)
        assert describe(ours.past_key_values) == describe(theirs.past_key_values)
        with torch.no_grad():
            later = [model(prompt[:, -1:], past_key_values=out.past_key_values).logits for out in (ours, theirs)]
        assert_near(ours.logits[0], theirs.logits[0], MODEL_BFLOAT16)
        assert_near(*later, MODEL_BFLOAT16)
    assert vars(graphs.prompts) == {"captures": 1, "refusals": 0, "replays": 2}


def test_the_cache_knows_its_tokens_and_its_model(graphs, prompts):
    model, prompt, cache = exact_model(graphs), graphs.tokens(1, 9), Cache()
    reply = model.generate(prompt, max_new_tokens=2, past_key_values=cache)
    with pytest.raises(ValueError, match="at position 0"):
        model.generate(reply.index_fill(1, reply.new_tensor([0]), 1), max_new_tokens=1, past_key_values=cache)
    with pytest.raises(ValueError, match="another model"):
        graphs.model(num_heads=4).generate(reply, max_new_tokens=1, past_key_values=cache)
    with pytest.raises(ValueError, match="only 0 and 1"):
        model.generate(prompt, attention_mask=torch.full_like(prompt, 2), max_new_tokens=1)
    wanted = model.generate(prompt, max_new_tokens=5, disable_compile=True)
    assert torch.equal(model.generate(reply, max_new_tokens=3, past_key_values=cache), wanted)
    assert (prompts.captures, prompts.replays) == (1, 0)


def test_a_changed_model_or_draft_model_gets_a_new_graph(graphs, prompts):
    model, prompt = graphs.model(), graphs.tokens(1, 7)
    drafts = [draft_of(model), draft_of(model)]
    for number, (options, captures) in enumerate(
        [({}, 1), ({"prompt_lookup_num_tokens": 2}, 1), *[({"assistant_model": drafts[i]}, 2 + i) for i in (0, 0, 1)]]
    ):
        ours = model.generate(prompt, max_new_tokens=4, **SCORED, **options)
        assert_same_outputs(model, ours, model.generate(prompt, max_new_tokens=4, disable_compile=True, **SCORED))
        assert (prompts.captures, prompts.replays) == (captures, number + 1 - captures)
    model.model.layers[0].attn.allow_neg_eigval = True
    assert_same_outputs(model, *both(model, prompt))
    model.release_decode_graphs()
    model.generate(prompt, max_new_tokens=1)
    assert prompts.captures == 5


@HAS_MTP
def test_an_mtp_head_drafts_as_after_the_ordinary_pass(graphs, prompts, tmp_path):
    model, prompt, streams = qwen_with_mtp(tmp_path)[0].to(graphs.device), graphs.tokens(1, 7) % 24, Collect()
    model.generate(prompt, max_new_tokens=24, use_mtp=True, streamer=streams)
    model.generate(prompt, max_new_tokens=24, use_mtp=True, streamer=(chunked := Collect()), prefill_chunk_size=4)
    assert streams.pieces == chunked.pieces and prompts.captures + prompts.refusals == 1


def test_other_prompts_take_the_ordinary_pass(graphs, prompts, monkeypatch):
    model, prompt = graphs.model(), graphs.tokens(1, 7)
    monkeypatch.setattr(prompt_graphs, "_MOST_CHANNELS", 9 * 64 * 64)
    model.generate(graphs.tokens(9, 2), max_new_tokens=1)
    model.generate(graphs.tokens(5, 65), max_new_tokens=1)
    model.generate(inputs_embeds=model.get_input_embeddings()(prompt), max_new_tokens=1)
    model.generate(prompt, max_new_tokens=1, past_key_values=Cache(3))
    model.train().generate(prompt, max_new_tokens=1)
    model.eval().model.layers[0].attn.longest_sequence = 63
    model.generate(prompt, max_new_tokens=1)
    assert not any(vars(prompts).values())


def test_a_users_mixer_sees_each_prompt_unpadded(graphs, prompts):
    model, shapes = graphs.model(), []

    class Watching(GatedDeltaNet):
        def mix(self, x, state):
            shapes.append(x.shape[:2])
            return super().mix(x, state)

    model.model.layers[0].attn.__class__ = Watching
    for length in (5, 7):
        model.generate(graphs.tokens(2, length), max_new_tokens=1)
    assert shapes == [(2, 5), (2, 7)] and not any(vars(prompts).values())


def test_a_replay_reads_weights_that_were_changed_in_place(graphs, prompts):
    model, prompt = exact_model(graphs), graphs.tokens(2, 7)
    model.generate(prompt, max_new_tokens=1)
    for x in model.parameters():
        x.data.add_(torch.randn_like(x), alpha=0.05)  # as a fused optimiser, which leaves the version alone
    assert_same_outputs(model, *both(model, prompt))
    assert (prompts.captures, prompts.replays) == (1, 1)


def test_a_prompt_that_needs_the_host_is_tried_once(monkeypatch):
    tries = []
    watch_graphs(monkeypatch, prompts=True)

    def refuse_prompts(step, *arguments):
        if step.func.__module__ != prompt_graphs.__name__:
            return rerun_python(step, *arguments)
        tries.append(step)
        return cuda_graph.Capture(step().output, None, "some operator")

    monkeypatch.setattr(cuda_graph, "capture", refuse_prompts)
    model = tiny_model("hybrid")
    for length in (5, 70):
        ours, theirs = both(model, tokens(1, length))
        assert torch.equal(ours.logits[0], theirs.logits[0])
    assert len(tries) == 1


@torch.no_grad()
def test_a_capture_sees_inside_the_ops():
    x, gate = torch.rand(1, 4, 1, 16), torch.rand(1, 4, 1)
    for context, is_opaque in ((inlined_ops, False), (nullcontext, True)):
        with Recording() as recording, context():
            chunk_gated_delta_rule(x, x, x, -gate, gate)
        assert any(call[0].namespace == "fla" for call in recording.calls) == is_opaque


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:decoding without a CUDA graph")
def test_a_recurrence_that_reads_the_lengths_on_the_host_is_not_captured(monkeypatch):
    graphs, model = watch_graphs(monkeypatch, "cuda"), tiny_model().to("cuda", torch.float64)
    assert_same_outputs(model, *both(model, tokens(2, 5, "cuda")))
    assert vars(graphs.prompts) == {"captures": 0, "refusals": 1, "replays": 0}


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in zoo.table() if "cache" not in case.lacks], ids=lambda x: x.name)
def test_every_type(case, monkeypatch):
    watch_graphs(monkeypatch, stand_in=rerun_python, prompts=True)
    model, prompt = case.model(), case.tokens(2)
    for mask in (torch.ones_like(prompt), left_mask([case.length, 3], case.length)):
        ours, theirs = both(model, prompt, attention_mask=mask, use_cache=True)
        assert_near(torch.stack(ours.logits), torch.stack(theirs.logits), case.tolerance)
