"""A cache that does not belong to a call is refused, or else gives what one uncached pass gives."""

import copy
import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fla.models import TransformerConfig, TransformerForCausalLM
from fla.models.utils import Cache
from fla.state.token_log import UNKNOWN
from fla.utils.tree import tensors_in
from tests.models.case import table
from tests.support.compare import assert_near
from tests.support.cuda_graphs import watch_graphs
from tests.support.tiny_models import OLD_CACHE_KEYWORD, SOFTMAX, VOCABULARY, left_mask, tiny_model, tokens, uncached
from tests.support.tolerances import EXACT

pytestmark = OLD_CACHE_KEYWORD
SCORED = {"return_dict_in_generate": True, "output_logits": True}
FULL = {"layers": [1], **SOFTMAX}


def changed(ids, sequence, column):
    ids = ids.clone()
    ids[sequence, column] = (ids[sequence, column] + 1) % VOCABULARY
    return ids


def assert_continues(model, ids, cache, **options):
    found, wanted = (
        model.generate(ids, max_new_tokens=2, **SCORED, **options, **way).logits
        for way in ({"past_key_values": cache}, {"use_cache": False})
    )
    assert_near(torch.stack(found), torch.stack(wanted), EXACT)


@pytest.mark.parametrize("how", ["eager", "graph", "saved", "copied"])
def test_a_history_that_differs_from_the_cached_one_is_refused(how, monkeypatch, tmp_path):
    if how == "graph":
        watch_graphs(monkeypatch)
    model, prompt, cache = tiny_model("hybrid"), tokens(2, 5), Cache()
    history = torch.cat([model.generate(prompt, past_key_values=cache, max_new_tokens=36), tokens(2, 3)], 1)
    prompt.zero_()  # the cache has its own copy
    if how == "saved":
        cache.save(tmp_path / "cache")
        cache = Cache.load(tmp_path / "cache", model)
    cache = copy.deepcopy(cache) if how == "copied" else cache
    for column in (0, 7, 39):
        with pytest.raises(ValueError, match=f"do not continue the cache: at position {column} of sequence 1"):
            model.generate(changed(history, 1, column), past_key_values=cache, max_new_tokens=2)
    with pytest.raises(ValueError, match="position 0 of sequence 0 they have padding"):
        model.generate(history, attention_mask=left_mask([43, 44], 44), past_key_values=cache, max_new_tokens=2)
    assert_continues(model, changed(history, 1, 40), cache)  # the cache is one token behind


def test_the_remembered_tokens_follow_padding_selection_cropping_and_embeddings():
    model, ids, mask, cache = tiny_model("hybrid"), tokens(2, 12), left_mask([12, 10], 12), Cache()
    with torch.no_grad():
        model(ids[:, :4].masked_fill(mask[:, :4] == 0, 1), mask[:, :4], past_key_values=cache)
        model(inputs_embeds=model.model.embeddings(ids[:, 4:6]), attention_mask=mask[:, :6], past_key_values=cache)
        cache.activate_past_recording()
        model(changed(ids, 0, 9)[:, 6:10], mask[:, :10], past_key_values=cache)
    cache.crop(-1)
    cache.deactivate_past_recording()
    cache.batch_select_indices([1, 0])
    ids, mask = ids.flip(0), mask.flip(0)
    with pytest.raises(ValueError, match="position 8 of sequence 0"):
        model.generate(changed(ids, 0, 8), attention_mask=mask, past_key_values=cache, max_new_tokens=2)
    assert_continues(model, ids, cache, attention_mask=mask)
    cache.reset()
    assert_continues(model, tokens(2, 30), cache)


def test_beams_reorder_the_remembered_tokens_with_the_states(monkeypatch):
    watch_graphs(monkeypatch)
    model, cache = tiny_model("hybrid"), Cache()
    model.generate(tokens(1, 4), past_key_values=cache, num_beams=3, max_new_tokens=6)
    logged = torch.cat(cache._tokens.pieces, 1)
    assert logged.shape == (3, 9) and UNKNOWN not in logged and len(logged.unique(dim=0)) > 1
    assert_continues(model, torch.cat([logged, tokens(3, 2)], 1), cache)


@pytest.mark.parametrize("changes", [{"num_heads": 8}, {"rope_theta": 50.0}, {"norm_eps": 0.1}], ids=str)
@torch.no_grad()
def test_a_config_that_gives_the_state_another_meaning_is_refused(changes, tmp_path, monkeypatch):
    watch_graphs(monkeypatch)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_heads": 2, "vocab_size": VOCABULARY}
    harmless = {"fuse_norm": False, "initializer_range": 1.0, "eos_token_id": None}
    model, other, twin = (
        TransformerForCausalLM(TransformerConfig(**sizes | x)).eval() for x in ({}, changes, harmless)
    )
    twin.load_state_dict(model.state_dict())
    ids = tokens(1, 6)
    cache = model(ids[:, :5]).past_key_values
    cache.save(tmp_path / "cache")
    for use in (
        lambda: other(ids[:, 5:], past_key_values=cache),
        lambda: other.generate(ids, past_key_values=cache, max_new_tokens=2),
        lambda: Cache.load(tmp_path / "cache", other),
    ):
        with pytest.raises(ValueError, match=f"another model, with `{next(iter(changes))}="):
            use()
    assert_near(twin(ids[:, 5:], past_key_values=cache).logits, uncached(model, ids)[:, 5:], EXACT)


@torch.no_grad()
def test_a_damaged_file_fails_its_checksum(tmp_path):
    path, bad = tmp_path / "cache", tmp_path / "bad"
    tiny_model("hybrid")(tokens(1, 9)).past_key_values.save(path)
    bad.write_bytes(path.read_bytes()[:-4096] + bytes(4096))
    with pytest.raises(ValueError, match="checksum"):
        Cache.load(bad)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file(load_file(path), bad, metadata | {"content": json.dumps(json.loads(metadata["content"]) | {"start": 3})})
    with pytest.raises(ValueError, match="checksum"):
        Cache.load(bad)


def assert_stream_equals_one_pass(model, lengths, cuts, tolerance=EXACT):
    """`lengths` lists each row's documents."""
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    ids, cache = torch.randint(3, model.config.vocab_size, positions.shape), Cache()
    parts = zip(ids.tensor_split(cuts, 1), positions.tensor_split(cuts, 1), strict=True)
    logits = torch.cat([model(x, position_ids=p, past_key_values=cache, use_cache=True).logits for x, p in parts], 1)
    for row, documents in enumerate(lengths):
        alone = [uncached(model, document[None])[0] for document in ids[row].split(documents)]
        assert_near(logits[row], torch.cat(alone), tolerance)


@pytest.mark.parametrize("cuts", [[20], [5], [12], [35], [15, 16, 25, 38]], ids=str)
@pytest.mark.parametrize("lengths", [[[12, 18, 10]], [[12, 18, 10], [3, 3, 34]]], ids=["one row", "two rows"])
def test_a_stream_of_documents_can_be_cut_anywhere(lengths, cuts):
    assert_stream_equals_one_pass(tiny_model("hybrid"), lengths, cuts)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=[] if case.model_type in ("lightnet", "rwkv7") else [pytest.mark.slow])
        for case in table()
        if not case.variant and not {"cache", "padding"} & set(case.lacks)
    ],
)
@torch.no_grad()
def test_every_type_starts_a_new_document_afresh(case):
    assert_stream_equals_one_pass(case.model(), [[12, 18, 10]], [20], case.tolerance)


@torch.no_grad()
def test_position_ids_still_continue_each_packed_sequence_and_seq_idx_is_not_misread():
    model, a, b, cache = tiny_model("hybrid"), tokens(1, 14), tokens(1, 9), Cache()
    positions = torch.cat([torch.arange(10), torch.arange(3), torch.arange(10, 14), torch.arange(3, 9)])[None]
    model(torch.cat([a[:, :10], b[:, :3]], 1), position_ids=positions[:, :13], past_key_values=cache)
    rest = torch.cat([a[:, 10:], b[:, 3:]], 1)
    with pytest.raises(ValueError, match="`seq_idx` starts at 1"):
        model(rest, seq_idx=torch.tensor([[1] * 4 + [2] * 6]), past_key_values=cache)
    logits = model(rest, position_ids=positions[:, 13:], past_key_values=cache).logits
    assert_near(logits, torch.cat([uncached(model, a)[:, 10:], uncached(model, b)[:, 3:]], 1), EXACT)


@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_shallow_copy_is_independent(with_gradients):
    model, ids = tiny_model(attn=FULL), tokens(1, 12)
    with torch.set_grad_enabled(with_gradients):
        cache = model(ids[:, :8]).past_key_values
        cache.activate_past_recording()
        model(ids[:, 8:10], past_key_values=cache)
        other = copy.copy(cache)
        model(ids[:, 10:11], past_key_values=other)
        assert (cache.get_seq_length(), other.get_seq_length()) == (10, 11)
        cache.crop(-2)
        model(tokens(1, 3), past_key_values=cache)
        other.crop(-2)
        assert_near(model(ids[:, 9:], past_key_values=other).logits, uncached(model, ids)[:, 9:], EXACT)


def test_training_fills_a_cache_that_is_passed_empty():
    model, ids, cache = tiny_model("hybrid").train(), tokens(1, 12), Cache()
    logits = torch.cat([model(part, past_key_values=cache).logits for part in ids.split(4, 1)], 1)
    assert cache.get_seq_length() == 12
    assert_near(logits, uncached(model, ids), EXACT)
    prefix, untouched = model(ids[:, :4], use_cache=True).past_key_values, Cache()
    model(ids[:, 4:], past_key_values=prefix)
    model(ids, past_key_values=untouched, use_cache=False)
    assert (prefix.get_seq_length(), untouched.get_seq_length()) == (4, 0)


def test_packed_documents_take_linear_memory_until_their_cache_is_read():
    model, lengths = tiny_model(attn=FULL), torch.tensor([0, 200, *[2] * 100])
    ids, following = tokens(1, 400), tokens(101, 1)
    cache = model(ids, cu_seqlens=lengths.cumsum(0)).past_key_values
    attention = cache._layers[1]
    assert max(x.numel() for x in tensors_in((attention.state, attention.packed))) <= 400 * model.config.hidden_size
    logits = model(following, past_key_values=cache).logits
    for document, span in ((0, slice(200)), (100, slice(398, 400))):
        wanted = uncached(model, torch.cat([ids[:, span], following[document, None]], 1))[0, -1:]
        assert_near(logits[document], wanted, EXACT)
    assert cache[1]["attn_state"][0].shape[:2] == (101, 201)


def test_mistakes_name_their_cause(tmp_path):
    model, ids = tiny_model("hybrid"), tokens(1, 6)
    with pytest.raises(IsADirectoryError, match="give the file"):
        Cache.load(tmp_path)
    with pytest.raises(IsADirectoryError, match="one file"):
        Cache().save(tmp_path)
    with pytest.raises(RuntimeError, match="filled with gradients on"):
        copy.deepcopy(model(ids).past_key_values)
    with pytest.raises(ValueError, match=r"only 0 and 1, got 0\.5"):
        model(ids, torch.tensor([[0, 0.5, 1, 1, 1, 1]]))
    with pytest.raises(NotImplementedError, match=r"fla\.serving\.Engine"):
        model.generate_batch([[5, 6]])
    with pytest.raises((NotImplementedError, ValueError), match="paged"):  # old transformers refuse it themselves
        model.generate(ids, max_new_tokens=2, cache_implementation="paged")
