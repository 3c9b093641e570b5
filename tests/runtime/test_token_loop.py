"""`generate` with its loop on the device, against transformers' own loop."""

import copy
from functools import wraps

import pytest
import torch

from fla.models.base.mtp_head import build_mtp_head
from fla.models.utils import Cache
from fla.runtime import token_loop
from fla.runtime.drafters import LookupDrafter
from fla.state.batch import Batch
from fla.state.store import StateStore
from tests.models import case as zoo
from tests.runtime.support import HAS_MTP, SCORED, Collect, assert_same_outputs
from tests.support.compare import assert_near
from tests.support.cuda_graphs import rerun_python, watch_graphs
from tests.support.drafters import draft_of, qwen_with_mtp
from tests.support.tiny_models import OLD_CACHE_KEYWORD, left_mask, tiny_model, uncached
from tests.support.tolerances import EXACT

pytestmark = OLD_CACHE_KEYWORD


@pytest.fixture
def steps(monkeypatch):
    """Each start of a step, and each arrival of a step's tokens, in order."""
    events = []
    for name in ("_start_step", "_receive"):
        method = getattr(token_loop.TokenLoop, name)
        monkeypatch.setattr(token_loop.TokenLoop, name, lambda *a, n=name, m=method: events.append(n) or m(*a))
    return events


def seeded(model, prompt, **options):
    torch.manual_seed(3)
    return model.generate(prompt, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7},
        {"min_new_tokens": 5},
        {"do_sample": True, "top_k": 0, "temperature": 0.8},
        {"do_sample": True, "top_k": 9, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.3, "min_length": 9},
    ],
    ids=["penalty", "min_length", "temperature", "all"],
)
def test_rules_stops_and_streams_are_those_of_transformers(graphs, steps, options):
    model, prompt, streams = graphs.model("hybrid"), graphs.tokens(3, 6), [Collect(), Collect(), Collect()]
    options = options | {"attention_mask": left_mask([6, 2, 4], 6, graphs.device), "max_new_tokens": 24}
    options["eos_token_id"] = list(range(3, 100, 4))
    theirs = seeded(model, prompt, disable_compile=True, streamer=streams[0], **SCORED, **options)
    assert not steps and theirs.sequences.shape[1] < 30 and (theirs.sequences[:, -1] == 0).any()
    assert torch.equal(seeded(model, prompt, streamer=streams[1], **options), theirs.sequences)
    assert_same_outputs(model, seeded(model, prompt, streamer=streams[2], **SCORED, **options), theirs)
    assert steps and vars(streams[0]) == vars(streams[1]) == vars(streams[2])


def test_a_step_starts_before_the_last_ones_tokens_are_read(graphs, steps):
    model, prompt = graphs.model(), graphs.tokens(1, 4)
    for new, temperature in ((5, 0.5), (7, 0.9)):
        steps.clear()
        model.generate(prompt, max_new_tokens=new, do_sample=True, temperature=temperature)
        assert steps == ["_start_step", "_receive"] * (new - 1) + ["_receive"]
    assert (graphs.captures, graphs.replays) == (1, 9)


def test_what_has_to_run_in_python_keeps_transformers_loop_and_the_graph(graphs, steps):
    model, prompt, lengths = graphs.model(), graphs.tokens(1, 4), []

    def stop_at_seven(input_ids, scores):
        lengths.append(input_ids.shape[1])
        return torch.tensor([input_ids.shape[1] == 7], device=input_ids.device)

    for options in ({"stopping_criteria": [stop_at_seven]}, {"no_repeat_ngram_size": 1}):
        ours, theirs = (
            model.generate(prompt, max_new_tokens=6, disable_compile=off, **options) for off in (False, True)
        )
        assert torch.equal(ours, theirs)
    assert not steps and lengths == [5, 6, 7] * 2 and graphs.replays == 1 + 5


def test_embeddings_chunks_and_a_streamer_that_reads_the_cache(graphs, steps):
    model, prompt, cache, copies = graphs.model("hybrid"), graphs.tokens(1, 7), Cache(), []
    wanted = model.generate(prompt, max_new_tokens=6, disable_compile=True)
    embeds = model.get_input_embeddings()(prompt)
    assert torch.equal(model.generate(inputs_embeds=embeds, max_new_tokens=6, prefill_chunk_size=3), wanted[:, 7:])
    streamer = Collect()
    streamer.put = lambda tokens: copies.append(copy.deepcopy(cache))
    assert torch.equal(model.generate(prompt, max_new_tokens=6, past_key_values=cache, streamer=streamer), wanted)
    assert [kept.get_seq_length() for kept in copies] == [0, *range(7, 13)] and steps.count("_receive") == 12
    assert torch.equal(model.generate(wanted[:, :10], max_new_tokens=3, past_key_values=copies[3]), wanted)
    with pytest.raises(ValueError, match="do not continue the cache"):
        model.generate(wanted.index_fill(1, wanted.new_tensor([10]), 1), max_new_tokens=1, past_key_values=cache)


def test_sampling_from_nan_raises_and_restores_the_cache(graphs):
    model, cache = graphs.model(), Cache()
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(RuntimeError, match="logits hold NaN"):
        model.generate(graphs.tokens(1, 4), max_new_tokens=4, do_sample=True, past_key_values=cache)
    assert cache.get_seq_length() == 0


@pytest.mark.parametrize(
    ("text", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 6, 1, 2], [3, 4, 5]),  # the longer match wins
        ([1, 2, 3, 1, 2, 4, 7, 1, 2], [4, 7, 1]),  # the nearer one
        ([5, 6, 5, 6], [5, 6, 5]),
        ([1, 2, 3], [3, 3, 3]),
    ],
)
def test_lookup(text, drafts):
    recent = torch.tensor([[*reversed(text), 0, 0, 0]])
    assert LookupDrafter(3, 2, 64).propose(recent, None, None).tolist() == [[text[-1], *drafts]]


@pytest.mark.parametrize("drafter", ["lookup", "model"])
@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.05, "min_new_tokens": 9}], ids=["plain", "rules"])
def test_speculation_gives_the_greedy_outputs(graphs, steps, drafter, options, monkeypatch):
    monkeypatch.setattr(token_loop, "_HEADROOM", 1)  # so that the history outgrows its first pool
    model = graphs.model("hybrid", vocab_size=5)
    prompt, mask = graphs.tokens(1, 240) % 5, left_mask([237], 240, graphs.device)
    drafts = {"prompt_lookup_num_tokens": 3} if drafter == "lookup" else {"assistant_model": draft_of(model)}
    options = options | {"attention_mask": mask, "max_new_tokens": 40, "eos_token_id": 5, **SCORED}
    theirs, streamer = model.generate(prompt, disable_compile=True, **options), Collect()
    assert_same_outputs(model, model.generate(prompt, streamer=streamer, **drafts, **options), theirs)
    counts = {len(piece[0]) for piece in streamer.pieces[1:]}
    assert len(counts) > 1 and graphs.captures == 2 and graphs.replays == steps.count("_start_step") - 2
    assert [token for piece in streamer.pieces for token in piece[0]] == theirs.sequences[0].tolist()


@pytest.mark.parametrize("new", [30, 41, 42, 43])
def test_lookups_that_keep_failing_pause_until_one_is_right(graphs, new, monkeypatch):
    model, prompt, drafted = graphs.model("hybrid"), graphs.tokens(1, 5), []
    options = {"max_new_tokens": new, "repetition_penalty": 1.3, **SCORED}
    theirs = model.generate(prompt, disable_compile=True, **options)
    right = torch.nn.functional.pad(theirs.sequences[0], (0, 8))
    drafts = torch.where(torch.arange(len(right), device=graphs.device) < 30, (right + 1) % 100, right)

    def propose(drafter, recent, pool, where):
        later = where.seen + torch.arange(1, 4, device=graphs.device)
        return torch.cat([recent[:, :1], drafts[later][None]], 1)

    start = token_loop.TokenLoop._start_step
    monkeypatch.setattr(token_loop.TokenLoop, "_start_step", lambda *a: drafted.append(bool(a[2])) or start(*a))
    monkeypatch.setattr(LookupDrafter, "propose", propose)
    assert_same_outputs(model, model.generate(prompt, prompt_lookup_num_tokens=3, **options), theirs)
    assert drafted[:15] == [True] * 8 + [False, True, False, False, True, False, False] and all(drafted[-2:])
    assert new == 30 or len(drafted) < 35
    drafted.clear()
    options["eos_token_id"] = int(theirs.sequences[0, 25])  # a step too many would spoil the returned cache
    ours = model.generate(prompt, prompt_lookup_num_tokens=3, **options)
    assert_same_outputs(model, ours, model.generate(prompt, disable_compile=True, **options))
    assert all(drafted)


def test_a_stop_token_among_right_drafts_and_a_filled_cache(graphs, steps):
    model, prompt = graphs.model("hybrid"), graphs.tokens(1, 9)
    draft, plain = copy.deepcopy(model), model.generate(prompt, max_new_tokens=12, disable_compile=True)
    for stop in plain[0, [9, 12, 14, 20]].tolist():
        options, cache = {"max_new_tokens": 12, "eos_token_id": stop, **SCORED}, Cache()
        with torch.no_grad():
            model(prompt[:, :5], past_key_values=cache)
        steps.clear()
        ours = model.generate(prompt, assistant_model=draft, past_key_values=cache, prefill_chunk_size=3, **options)
        assert steps.count("_receive") == 1 + -(-(len(ours.logits) - 1) // 5)  # four drafts a step, all right
        assert_same_outputs(model, ours, model.generate(prompt, disable_compile=True, **options))
    assert graphs.captures == 1


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in zoo.table() if not case.variant], ids=lambda case: case.name)
def test_every_type_speculates(case, monkeypatch):
    """One that has no graph, or a `forward` of its own, does so in transformers' loop."""
    graphs = watch_graphs(monkeypatch, stand_in=rerun_python)
    model, prompt = case.model(), case.tokens(1)
    options = {"max_new_tokens": 9, "use_cache": True, "eos_token_id": zoo.VOCABULARY}
    wanted = model.generate(prompt, disable_compile=True, **options)
    assert torch.equal(model.generate(prompt, assistant_model=draft_of(model, 2), **options), wanted)
    assert graphs.replays > 0 or "graph" in case.lacks or not model.runs_bare_steps()


def test_a_replaced_draft_model_gets_a_new_graph(graphs):
    model, prompt = graphs.model(), graphs.tokens(1, 4)
    drafts = [draft_of(model), draft_of(model)]
    outputs = [model.generate(prompt, max_new_tokens=8, assistant_model=drafts[index]) for index in (0, 0, 1)]
    assert graphs.captures == 2 and torch.equal(outputs[0], outputs[2])


def test_speculative_sampling_keeps_the_distribution(graphs):
    """Each token of a long sample is drawn from the model's distribution, whether a draft proposed it or not."""
    model, prompt = graphs.model(vocab_size=4, num_hidden_layers=1), graphs.tokens(1, 4) % 4
    options = {"do_sample": True, "temperature": 1.5, "max_new_tokens": 400, "eos_token_id": 4}
    sample = model.generate(prompt, assistant_model=draft_of(model, 2), **options)
    ranked, order = (uncached(model, sample)[0, 3:-1] / 1.5).softmax(1).sort(1)
    found = (order == sample[0, 4:, None]).sum(0)  # by rank, as drafts would favour the likeliest
    assert ((found - ranked.sum(0)).abs() < 4 * (ranked * (1 - ranked)).sum(0).sqrt()).all()
    assert graphs.replays < 300


@pytest.mark.parametrize("experts", [False, True], ids=["dense", "experts"])
@torch.no_grad()
def test_the_mtp_head_is_the_checkpoints(experts, tmp_path):
    ours, theirs, head = qwen_with_mtp(tmp_path, experts)
    ids = torch.randint(0, 24, (1, 9))
    hidden = theirs.model(ids).last_hidden_state
    found = build_mtp_head(ours)(ours.model.embed(ids), hidden, Batch(1, 9), StateStore())
    assert_near(found, head(theirs, ids, torch.nn.functional.pad(hidden, (0, 0, 1, -1))), EXACT)


@HAS_MTP
def test_mtp_gives_the_greedy_outputs_and_drafts_as_its_head_would(graphs, tmp_path):
    model, theirs, head = qwen_with_mtp(tmp_path)
    model, prompt, streamer = model.to(graphs.device), graphs.tokens(1, 7) % 24, Collect()
    plain = model.generate(prompt, max_new_tokens=30, disable_compile=True, **SCORED)
    ours = model.generate(prompt, max_new_tokens=30, use_mtp=True, num_assistant_tokens=2, streamer=streamer, **SCORED)
    assert_same_outputs(model, ours, plain)
    ids, length, counts = plain.sequences.cpu(), 8, [len(piece[0]) for piece in streamer.pieces[2:]]
    with torch.no_grad():
        before = torch.nn.functional.pad(theirs.model(ids).last_hidden_state, (0, 0, 1, -1))
        for count in counts[:-1]:
            first = head(theirs, ids[:, :length], before[:, :length])[:, -1:]
            second = head(theirs, ids[:, : length + 1], torch.cat([before[:, :length], first], 1))[:, -1:]
            right = theirs.lm_head(torch.cat([first, second], 1))[0].argmax(1) == ids[0, length : length + 2]
            assert count == 1 + right.cumprod(0).sum()
            length += count
    assert max(counts) > 1 and graphs.replays >= len(counts) - 1


@HAS_MTP
def test_mtp_runs_without_graphs_and_refuses_what_it_cannot_do(tmp_path):
    model, prompt = qwen_with_mtp(tmp_path)[0], torch.tensor([[5, 6, 7]])
    assert torch.equal(*(model.generate(prompt, max_new_tokens=6, use_mtp=on) for on in (True, False)))
    with pytest.raises(NotImplementedError, match="`use_mtp` cannot be combined with logits processors"):
        model.generate(prompt, max_new_tokens=6, use_mtp=True, no_repeat_ngram_size=2)
    with pytest.raises(ValueError, match="no MTP head"):
        tiny_model().generate(prompt, max_new_tokens=6, use_mtp=True)
    del model.mtp.norm.weight
    with pytest.raises(NotImplementedError, match=r"`norm\.weight` is missing"):
        model.generate(prompt, max_new_tokens=6, use_mtp=True)


def test_one_new_token_after_embeddings(graphs):
    model, prompt = graphs.model(), graphs.tokens(1, 4)
    wanted, embeds = model.generate(prompt, max_new_tokens=1)[:, 4:], model.get_input_embeddings()(prompt)
    for options in ({"max_new_tokens": 1, "eos_token_id": 2}, {"max_new_tokens": 5, "eos_token_id": int(wanted)}):
        assert torch.equal(model.generate(inputs_embeds=embeds, **options), wanted)


@pytest.mark.parametrize("options", [{}, {"disable_compile": True}, {"prefill_chunk_size": 3}], ids=str)
def test_embeddings_stand_for_the_prompt_even_beside_input_ids(graphs, options):
    """As in transformers, the ids then only start the result. That is how images reach a language model."""
    model, shown, meant = graphs.model("hybrid"), graphs.tokens(2, 7), graphs.tokens(2, 7)
    embeds, wanted = model.get_input_embeddings()(meant), model.generate(meant, max_new_tokens=5)[:, 7:]
    for ids, mask in ((shown, None), (shown[:, :2], torch.ones_like(shown))):
        found = model.generate(ids, inputs_embeds=embeds, attention_mask=mask, max_new_tokens=5, **options)
        assert torch.equal(found, torch.cat([ids, wanted], 1))
    cache = Cache()
    model.generate(inputs_embeds=embeds[:, :4], max_new_tokens=1, past_key_values=cache)
    options = options | {"max_new_tokens": 5, "past_key_values": cache, "attention_mask": torch.ones_like(shown)}
    with pytest.raises(ValueError, match="`inputs_embeds` must cover the whole"):
        model.generate(shown, inputs_embeds=embeds[:, 4:], **options)
    assert torch.equal(model.generate(shown, inputs_embeds=embeds, **options)[:, 7:], wanted)
    with pytest.raises(ValueError, match="speculative decoding needs"):
        model.generate(shown[:1], inputs_embeds=embeds[:1], max_new_tokens=5, prompt_lookup_num_tokens=2)


def test_a_replaced_method_of_the_loop_runs_at_every_step_but_pefts_keeps_the_loop(graphs, steps):
    peft, model, prompt, calls = pytest.importorskip("peft"), graphs.model(), graphs.tokens(1, 4), []
    prepare = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = wraps(prepare)(lambda *a, **k: calls.append(1) or prepare(*a, **k))
    model.generate(prompt, max_new_tokens=3)
    assert len(calls) == 3 and not steps
    model.prepare_inputs_for_generation = prepare
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], task_type="CAUSAL_LM")).eval()
    adapted.generate(prompt, max_new_tokens=3)
    assert steps.count("_receive") == 3
