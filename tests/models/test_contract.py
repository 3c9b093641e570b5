"""What every model type must do."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from fla._catalog import MODEL_TYPES
from fla.models.utils import Cache
from tests.models.case import HYBRID, VOCABULARY
from tests.models.table import CASES, PLAIN, WHOLE, each
from tests.support.compare import assert_near
from tests.support.cuda_graphs import rerun_python, watch_graphs
from tests.support.tiny_models import OLD_CACHE_KEYWORD, gradients, in_pieces, uncached

pytestmark = OLD_CACHE_KEYWORD


def test_every_type_has_a_case():
    assert sorted(case.model_type for case in PLAIN) == sorted(MODEL_TYPES)


@each(CASES, "cache")
def test_cached_equals_uncached(case):
    model, ids = case.model(), case.tokens(2)
    sizes = [1, 2, case.length - 10, 1, 1, 4, 1]
    assert_near(in_pieces(model, ids, sizes), uncached(model, ids), case.tolerance)


@each(CASES, "padding")
def test_padded_and_packed_equal_unpadded(case):
    model, ids, length = case.model(), case.tokens(3), case.length
    mask = torch.ones_like(ids)
    mask[0, :6], mask[1, -5:], mask[2, 3:5] = 0, 0, 0
    rows = [row[real][None] for row, real in zip(ids, mask.bool(), strict=True)]
    wanted = torch.cat([uncached(model, row) for row in rows], 1)
    bounds = torch.tensor([0, *mask.sum(1).cumsum(0)])
    with torch.no_grad():
        assert_near(model(ids, mask, use_cache=False).logits[mask.bool()][None], wanted, case.tolerance)
        assert_near(model(torch.cat(rows, 1), cu_seqlens=bounds, use_cache=False).logits, wanted, case.tolerance)
    if "cache" not in case.lacks:
        found = in_pieces(model, ids, [4, length - 10, 1, 1, 4], mask)
        assert_near(found[mask.bool()][None], wanted, case.tolerance)


@each(CASES)
def test_gradients_reach_every_parameter_with_and_without_checkpointing(case):
    model, ids = case.model(), case.tokens(2)
    other = copy.deepcopy(model)
    other.gradient_checkpointing_enable()
    plain, recomputed = gradients(model, ids), gradients(other, ids)
    idle = {name for name, gradient in plain.items() if gradient is None or not gradient.any()}
    assert idle == {name for name in plain if any(part in name for part in case.unused)}
    assert all(gradient.isfinite().all() for gradient in plain.values() if gradient is not None)
    torch.testing.assert_close(recomputed, plain)


@each(WHOLE)
def test_save_load_and_pickle(case, tmp_path):
    model, ids = case.model(), case.tokens(1)
    model.save_pretrained(tmp_path)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert type(loaded) is type(model) and not report["missing_keys"] and not report["unexpected_keys"]
    for other in (loaded, pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert_near(uncached(other, ids), uncached(model, ids), 1e-6)


@each(WHOLE)
def test_meta_device(case):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(case.config())
    model.to_empty(device="cpu")
    for x in (*model.parameters(), *model.buffers()):
        x.data.fill_(torch.nan if x.is_floating_point() else -1)
    model.post_init()
    direct = type(model)(case.config())
    for (name, x), wanted in zip(model.state_dict().items(), direct.state_dict().values(), strict=True):
        assert x.isfinite().all() and (x.numel() < 256 or 0.5 <= (x.std() + 1e-9) / (wanted.std() + 1e-9) <= 2), name
    assert uncached(model, case.tokens(1)).isfinite().all()


@each(WHOLE)
def test_beams_and_prompt_lookup(case):
    model, ids = case.model(), case.tokens(1)[:, :6].repeat(1, 2)
    common = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 4, "do_sample": False}
    greedy = model.generate(ids, **common)
    assert torch.equal(uncached(model, greedy)[:, 11:-1].argmax(-1), greedy[:, 12:])
    beams = [model.generate(ids, num_beams=2, use_cache=cached, **common) for cached in (True, False)]
    assert torch.equal(*beams)
    assert torch.equal(model.generate(ids, prompt_lookup_num_tokens=3, eos_token_id=VOCABULARY, **common), greedy)


@each(WHOLE, "cache")
def test_rollback_and_cache_files(case, tmp_path):
    model, ids = case.model(), case.tokens(2)
    with torch.no_grad():
        cache = model(ids[:, :-8], use_cache=True).past_key_values
        cache.activate_past_recording()
        model(torch.cat([ids[:, -8:-5], ids[:, :4]], 1), past_key_values=cache, use_cache=True)
        cache.crop(-4)
        cache.save(tmp_path / "cache")
        found = model(ids[:, -5:], past_key_values=Cache.load(tmp_path / "cache", model), use_cache=True).logits
    assert_near(found, uncached(model, ids)[:, -5:], case.tolerance)


@each(PLAIN)
def test_hybrid_attention_and_attention_residuals_work_or_are_refused(case):
    for changes in [{"attnres_block_size": 2}] + ([] if "hybrid" in case.lacks else [HYBRID]):
        if set(changes) <= set(case.config().lacks):
            with pytest.raises(ValueError, match=next(iter(changes))):
                case.config(**changes)
        else:
            changed = replace(case, changes=case.changes | changes)
            model, ids = changed.model(), case.tokens(2)
            assert model.state_dict().keys() != case.model(**dict.fromkeys(changes)).state_dict().keys()
            assert_near(in_pieces(model, ids, [case.length - 3, 1, 2]), uncached(model, ids), case.tolerance)


@each(WHOLE, "cache", "graph")
def test_the_static_step_equals_the_plain_one(case, monkeypatch):
    """The buffers and the step that a CUDA graph replays, without the graph."""
    graphs = watch_graphs(monkeypatch, stand_in=rerun_python)
    model, ids = case.model(), case.tokens(2)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, output_logits=True, return_dict_in_generate=True
    )
    assert graphs.replays == 2
    assert_near(torch.stack(output.logits, 1), uncached(model, output.sequences)[:, -5:-1], case.tolerance)


@pytest.mark.slow
@each(WHOLE, "compile")
def test_one_compiled_graph_for_all_lengths(case):
    torch.compiler.reset()
    model, other = case.model(), case.model()
    other.load_state_dict(model.state_dict())
    other.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    for packed in (False, True):
        for turn, length in enumerate((11, 70)):
            ids = replace(case, length=length).tokens(1 if packed else 2)
            keywords = {"cu_seqlens": torch.tensor([0, 4, length])} if packed else {}
            with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
                found = gradients(other, ids, **keywords)
            torch.testing.assert_close(found, gradients(model, ids, **keywords), rtol=1e-3, atol=1e-5)


@pytest.mark.gpu
@each(WHOLE)
def test_bfloat16_on_the_gpu(case, monkeypatch):
    graphs = watch_graphs(monkeypatch, "cuda")
    case = replace(case, length=max(case.length, 70))
    model, ids = case.model(**case.half_changes).bfloat16().cuda(), case.tokens(2, "cuda")
    wide = copy.deepcopy(model).cpu().float()
    model.generate(case.tokens(2, "cuda")[:, 3:], max_new_tokens=1)  # so that the next prompt is a replay
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, output_logits=True, return_dict_in_generate=True
    )
    wanted = uncached(wide, output.sequences.cpu())
    assert_near(uncached(model, ids), wanted[:, : case.length], case.half_tolerance, "logits")
    assert_near(torch.stack(output.logits, 1), wanted[:, -7:-1], case.half_tolerance, "generated logits")
    assert (graphs.captures > 0) == (not {"cache", "graph"} & set(case.lacks))
    found, wanted = (
        torch.cat([x.flatten() for x in gradients(*pair).values() if x is not None])
        for pair in ((model, ids), (wide, ids.cpu()))
    )
    assert_near(found, wanted, 2 * case.half_tolerance, "gradients")
