"""`Cache` as layers outside this package and transformers use it."""

import copy
import dataclasses
import json

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fla.models.utils import Cache, FLACache, FLALayer, LegacyFLACache
from fla.state import serialization
from tests.support.compare import assert_near
from tests.support.tiny_models import left_mask, tiny_model, tokens, uncached
from tests.support.tolerances import EXACT

WINDOW = {"window_size": 4}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def steps(start, end):
    return (torch.arange(start, end).float().view(1, -1, 1),)


def held(cache, layer=0):
    return cache[layer]["attn_state"][0].flatten().tolist()


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: torch.Tensor


class Plain:
    def __init__(self, value):
        self.value, self.note = value, "kept"


def nested(x):
    return {"pair": (x, [x, None]), "frozen": Frozen(x), "plain": Plain(x)}


def leaves(state):
    return [state["pair"][0], state["pair"][1][0], state["frozen"].value, state["plain"].value]


@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize("sizes", [[3, 3], [3, 3, 5], [4, 0, 1], [9, 40, 2], [1] * 60])
def test_a_window_keeps_its_last_steps_after_updates_of_any_length(sizes, with_gradients):
    cache, seen = Cache(), 0
    for size in sizes:
        with torch.set_grad_enabled(with_gradients):
            cache.update(attn_state=steps(seen, seen + size), cache_kwargs=None if seen else WINDOW)
        seen += size
        assert held(cache) == list(range(seen))[-4:] and cache.get_seq_length() == seen


def test_update_returns_the_live_dict_and_none_leaves_a_field_alone():
    cache, x = Cache(), torch.ones(1, 2)
    state = cache.update(recurrent_state=x, conv_state=(x,), offset=3)
    assert cache.update(ffn_state=x, offset=0) is state is cache[0]
    assert state == {"recurrent_state": x, "attn_state": None, "conv_state": (x,), "ffn_state": x}
    assert cache.get_seq_length() == 3
    with pytest.raises(KeyError, match="no layer 1"):
        cache[1]


def test_an_assigned_attention_state_is_the_one_extended():
    cache = Cache()
    cache.update(attn_state=steps(0, 2))["attn_state"] = steps(7, 9)
    cache.update(attn_state=steps(2, 3))
    assert held(cache) == [7, 8, 2]


def test_counts_are_per_layer_and_start_from_seen_tokens():
    cache, x = Cache(seen_tokens=5), torch.ones(1, 2)
    assert cache.get_seq_length() == 5 and Cache().get_seq_length(3) == 0
    cache.update(x, layer_idx=2, offset=4)
    cache.update(x, layer_idx=2, offset=None)
    cache.update(attn_state=steps(0, 2), layer_idx=0, offset=9)
    cache.update(x, layer_idx=0)
    assert [cache.get_seq_length(layer) for layer in range(3)] == [8, 5, 9]
    assert cache[1]["recurrent_state"] is None and cache[2]["recurrent_state"] is x


def test_reset():
    model, ids = tiny_model("hybrid"), tokens(2, 10)
    cache = model(tokens(3, 12), left_mask([2, 5, 12], 12)).past_key_values
    cache.reset()
    assert cache.get_seq_length() == 0 and all(value is None for state in cache for value in state.values())
    assert_near(model(ids, past_key_values=cache).logits, uncached(model, ids), EXACT)


def test_legacy_tuples_both_ways():
    cache = LegacyFLACache()
    cache.update(torch.ones(1, 2), layer_idx=0, offset=6)
    cache.update(attn_state=steps(0, 6), layer_idx=2, cache_kwargs=WINDOW)
    exported = cache.to_legacy_cache()
    back = FLACache.from_legacy_cache(exported)
    back.update(attn_state=steps(6, 7), layer_idx=2)
    cache.update(attn_state=steps(9, 10), layer_idx=2)
    assert [back.get_seq_length(layer) for layer in range(3)] == [6, 0, 7]
    assert held(back, 2) == [3, 4, 5, 6] and held(exported, 2) == [2, 3, 4, 5]
    assert Cache.from_legacy_cache([None, dict(exported[0])], seen_tokens=6).get_seq_length(1) == 6
    assert Cache.from_legacy_cache(cache) is cache
    assert len(Cache.from_legacy_cache(transformers.DynamicCache())) == 0
    with pytest.raises(TypeError, match="entry 0"):
        Cache.from_legacy_cache([(torch.ones(1), torch.ones(1))])


def test_plain_dicts_of_a_padded_batch_continue_with_the_mask():
    model, ids, mask = tiny_model("hybrid"), tokens(2, 9), left_mask([5, 9], 9)
    states = [dict(state) for state in model(ids[:, :7], mask[:, :7]).past_key_values]
    logits = model(ids[:, 7:], mask, past_key_values=Cache.from_legacy_cache(states, 7)).logits
    assert_near(logits, model(ids, mask).logits[:, 7:], EXACT)


def test_reorder_select_and_repeat_reach_nested_and_custom_states():
    cache = Cache()
    cache.update(nested(torch.tensor([10, 11, 12])))
    for change, argument, expected in [
        (cache.reorder_cache, torch.tensor([2, 0, 0]), [12, 10, 10]),
        (cache.batch_select_indices, torch.tensor([True, True, False]), [12, 10]),
        (cache.batch_repeat_interleave, 2, [12, 12, 10, 10]),
    ]:
        change(argument)
        assert [x.tolist() for x in leaves(cache[0]["recurrent_state"])] == [expected] * 4
    with pytest.raises(IndexError):
        cache.batch_select_indices([0, 4])
    assert cache.batch_size == 4 and cache[0]["recurrent_state"]["plain"].note == "kept"


def test_crop_slices_pure_attention():
    model, ids = tiny_model("softmax"), tokens(2, 12)
    cache = model(torch.cat([ids[:, :6], tokens(2, 5)], 1)).past_key_values
    assert cache.is_croppable
    for argument, left in [(0, 11), (20, 11), (-2, 9), (6, 6)]:
        cache.crop(argument)
        assert cache.get_seq_length() == left
    assert_near(model(ids[:, 6:], past_key_values=cache).logits, uncached(model, ids)[:, 6:], EXACT)


def test_an_inexact_crop_raises_and_leaves_the_cache_usable():
    model, ids = tiny_model(attn={"layers": [0], "num_heads": 4}), tokens(1, 12)
    cache = model(ids[:, :6]).past_key_values
    assert not cache.is_croppable
    with pytest.raises(NotImplementedError, match="from 6 to 5"):
        cache.crop(-1)
    cache.activate_past_recording()
    model(ids[:, 6:9], past_key_values=cache)
    with pytest.raises(NotImplementedError, match="from 9 to 5"):
        cache.crop(5)
    with pytest.raises(ValueError, match="drop 10"):
        cache.crop(-10)
    assert_near(model(ids[:, 9:], past_key_values=cache).logits, uncached(model, ids)[:, 9:], EXACT)


def test_what_transformers_asks_of_a_cache():
    cache = Cache()
    assert isinstance(cache, transformers.Cache) and not cache.is_compileable and not FLALayer().is_compileable
    assert not cache.is_initialized and not all(cache.is_linear) and cache.get_mask_sizes(3, 0) == (3, 0)
    cache.update(attn_state=steps(0, 6))
    cache.update(attn_state=steps(0, 6), layer_idx=1, cache_kwargs=WINDOW)
    assert cache.is_initialized and cache.is_sliding == [False, True] and not cache.is_croppable
    assert [cache.get_max_length(0), cache.get_max_cache_shape(1)] == [-1, 4]
    assert [cache.get_mask_sizes(2, 0), cache.get_mask_sizes(torch.arange(2), 1)] == [(8, 0), (5, 3)]


def test_forward_says_that_it_cannot_fill_a_foreign_cache():
    with pytest.warns(UserWarning, match="DynamicCache stays empty"):
        output = tiny_model()(tokens(1, 3), past_key_values=transformers.DynamicCache())
    assert output.past_key_values.get_seq_length() == 3


def test_a_deep_copy_is_independent():
    model, ids = tiny_model("hybrid"), tokens(1, 12)
    cache = model(ids[:, :10]).past_key_values
    other = copy.deepcopy(cache)
    model(ids[:, 10:11], past_key_values=other)
    model(tokens(1, 1), past_key_values=cache)
    assert_near(model(ids[:, 11:], past_key_values=other).logits, uncached(model, ids)[:, 11:], EXACT)


def test_decoding_seldom_moves_the_history():
    cache, moves, address = Cache(), 0, None
    for step in range(3000):
        keys = cache.update(attn_state=steps(step, step + 1))["attn_state"][0]
        moves, address = moves + (keys.data_ptr() != address), keys.data_ptr()
    assert held(cache) == list(range(3000)) and moves <= 12


def test_a_window_does_not_keep_the_prompt_alive():
    keys = Cache().update(attn_state=steps(0, 3000), cache_kwargs=WINDOW)["attn_state"][0]
    assert keys.untyped_storage().nbytes() <= 4 * 32


def test_a_cache_made_in_inference_mode_continues_outside_it():
    model, ids = tiny_model("hybrid"), tokens(1, 6)
    with torch.inference_mode():
        cache = model(ids[:, :5]).past_key_values
    assert_near(model(ids[:, 5:], past_key_values=cache).logits, uncached(model, ids)[:, 5:], EXACT)


def test_a_failure_in_a_later_layer_undoes_the_earlier_ones():
    model, ids = tiny_model("hybrid"), tokens(1, 11)
    cache = model(ids[:, :10]).past_key_values
    hook = model.model.layers[2].mlp.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(tokens(1, 1), past_key_values=cache)
    hook.remove()
    assert_near(model(ids[:, 10:], past_key_values=cache).logits, uncached(model, ids)[:, 10:], EXACT)


@pytest.mark.parametrize(
    "changes", [{"num_hidden_layers": 3}, {"head_dim": 8}, {"attn": {"layers": [1], "num_heads": 4}}]
)
def test_a_cache_of_another_model_is_refused(changes, tmp_path):
    cache, other = tiny_model()(tokens(1, 4)).past_key_values, tiny_model(**changes)
    cache.save(tmp_path / "cache")
    with pytest.raises(ValueError, match="another model"):
        other(tokens(1, 1), past_key_values=cache)
    with pytest.raises(ValueError, match="another model"):
        Cache.load(tmp_path / "cache", other)
    with pytest.raises(ValueError, match=r"another model|another kind of layer|`cache` must have shape"):
        other(tokens(1, 1), past_key_values=cache.to_legacy_cache())


def test_a_cache_with_another_window_is_refused():
    narrow, wide = (tiny_model(attn={"layers": [1], "num_heads": 4, "window_size": size}) for size in (3, 9))
    cache = narrow(tokens(1, 6)).past_key_values
    for given, message in [(cache, "another model"), (cache.to_legacy_cache(), "window of 3")]:
        with pytest.raises(ValueError, match=message):
            wide(tokens(1, 1), past_key_values=given)


def test_the_stored_format(tmp_path):
    """Files of version 1 must stay readable."""
    tensors = {"layers.0.recurrent_state": torch.ones(1, 2), "layers.0.attn_state.0": steps(2, 6)[0]}
    layer = {"recurrent_state": {"tensor": "layers.0.recurrent_state"}, "conv_state": None, "ffn_state": None}
    layer |= {"attn_state": {"tuple": [{"tensor": "layers.0.attn_state.0"}]}, "seen": 6, "window": 4, "lengths": None}
    content = {"model": None, "start": 0, "layers": {"list": [{"dict": layer}]}}
    save_file(tensors, tmp_path / "old", {"format": "fla-cache", "version": "1", "content": json.dumps(content)})
    cache = Cache.load(tmp_path / "old")
    assert (cache.get_seq_length(), cache.get_max_length(), held(cache)) == (6, 4, [2, 3, 4, 5])
    cache.save(tmp_path / "new")
    with safe_open(tmp_path / "new", "pt") as file:
        assert file.metadata()["version"] == "2"
        written = json.loads(file.metadata()["content"])
    layer["documents_per_row"] = None
    assert written == content | {"settings": None, "tokens": {"dict": {"pieces": {"tuple": []}, "start": 0, "end": 0}}}


def test_bad_files_are_refused(tmp_path):
    path, bad = tmp_path / "cache", tmp_path / "bad"
    tiny_model()(tokens(1, 4)).past_key_values.save(path)
    for size in (0, 50, path.stat().st_size - 1):
        bad.write_bytes(path.read_bytes()[:size])
        with pytest.raises(ValueError, match="truncated or damaged"):
            Cache.load(bad)
    for metadata, message in [(None, "not a saved cache"), ({"format": "fla-cache", "version": "3"}, "format 3")]:
        save_file(load_file(path), bad, metadata)
        with pytest.raises(ValueError, match=message):
            Cache.load(bad)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    cache, path = Cache(), tmp_path / "cache"
    cache.update(attn_state=steps(0, 2))
    cache.save(path)
    cache.update(attn_state=steps(2, 3))

    def disk_full(tensors, name, metadata):
        name.write_bytes(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(serialization, "save_file", disk_full)
    with pytest.raises(OSError, match="no space"):
        cache.save(path)
    cache.update(Plain(torch.ones(1)))
    with pytest.raises(TypeError, match="a Plain"):
        cache.save(path)
    assert held(Cache.load(path)) == [0, 1] and list(tmp_path.iterdir()) == [path]


def test_offloading_is_refused_where_it_cannot_be_honoured():
    with pytest.raises(NotImplementedError, match="offloading"):
        Cache(offloading=True).update(torch.ones(1))


@pytest.mark.gpu
def test_offload_reaches_nested_states_and_has_finished_when_it_returns():
    cache, x = Cache(), torch.randn(4, 1 << 22, device="cuda")
    cache.update(nested(x * 2))
    cache.update(x, layer_idx=1)
    cache.offload(0)
    last = leaves(cache[0]["recurrent_state"])[-1][-1, -8:].clone()
    assert torch.equal(last, 2 * x[-1, -8:].cpu()) and cache[1]["recurrent_state"].is_cuda
    assert all(leaf.is_pinned() for leaf in leaves(cache[0]["recurrent_state"]))
    cache.prefetch()
    assert all(torch.equal(leaf, 2 * x) for leaf in leaves(cache[0]["recurrent_state"]))


@pytest.mark.gpu
def test_offloading_gives_the_same_tokens_in_the_memory_of_a_few_layers():
    model = tiny_model(head_dim=64, num_hidden_layers=12, attn={"layers": [5], "num_heads": 4}).cuda()
    prompt, results, peaks = tokens(256, 3, "cuda"), [], []

    def after_the_prompt(input_ids, scores):
        if input_ids.shape[1] == 4:
            torch.cuda.reset_peak_memory_stats()
        return scores

    options = {"max_new_tokens": 8, "disable_compile": True, "logits_processor": [after_the_prompt]}
    model.generate(prompt, **options)
    for offloading in (False, True):
        before = torch.cuda.memory_allocated()
        results.append(model.generate(prompt, past_key_values=Cache(offloading=offloading), **options))
        peaks.append((torch.cuda.max_memory_allocated() - before) / (256 * 2 * 64 * 64 * 4))
    print("peak memory in recurrent states of one layer, without and with offloading:", peaks)
    assert torch.equal(*results)
    assert peaks[0] > 11 and peaks[1] < 3  # this layer's state, the next layer's, and activations
