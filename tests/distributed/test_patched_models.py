"""`parallelize` on patched models of transformers, against the same model in one process."""

import copy

import pytest
import torch

import fla
from fla.distributed import parallelize
from tests.distributed.ranks import mesh_of, on_ranks
from tests.support.compare import assert_near
from tests.support.patched_hybrids import named_gradients, tiny_hybrid
from tests.support.tolerances import PATCHED_HYBRID
from tests.support.transformers_models import tiny_transformers_model

DOCUMENTS = [(2, 15, 4), (11, 10)]  # of each part of the data


def batch_of(parts):
    ids = [torch.randint(3, 80, (1, 21), generator=torch.manual_seed(part)) for part in parts]
    positions = [torch.arange(length) for part in parts for length in DOCUMENTS[part]]
    return {"input_ids": torch.cat(ids, 1), "labels": torch.cat(ids, 1), "position_ids": torch.cat(positions)[None]}


def assert_patched_models_match(cases):
    for kind, sizes in cases:
        torch.manual_seed(0)
        whole = fla.patch(tiny_transformers_model(kind) if kind == "llama" else tiny_hybrid(kind)).train()
        model = copy.deepcopy(whole)
        if "cp" in sizes:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        parallel = parallelize(model, mesh_of(**sizes))
        own, joined = batch_of([parallel.data_rank]), batch_of(range(parallel.data_ranks))
        if kind == "llama":  # no hybrid, so its rows are its sequences
            own, joined = ({name: x[name].view(-1, 21) for name in ("input_ids", "labels")} for x in (own, joined))
        loss = whole(**joined, use_cache=False).loss
        assert_near(parallel.step(own), loss, PATCHED_HYBRID, kind)
        found = dict(model.named_parameters())
        for name, gradient in named_gradients(whole, loss).items():
            if "visual" not in name:
                assert_near(found[name].grad.full_tensor(), gradient, PATCHED_HYBRID, f"{name} of {kind}")
        if "cp" in sizes:
            marks = {"seq_idx": (own["position_ids"] == 0).cumsum(1), "position_ids": torch.arange(21)[None]}
            with torch.no_grad():
                assert_near(parallel.step(own | marks), loss, PATCHED_HYBRID, f"{kind} with seq_idx")
    for name in ("pixel_values", "cu_seqlens"):
        with pytest.raises(ValueError, match=f"`{name}`"):
            parallel.step(own | {name: torch.tensor([0, 21])})
    with pytest.raises(ValueError, match="`bias_rate`"):
        parallel.step(own, bias_rate=0.1)


def refuse():
    hybrid, llama = fla.patch(tiny_hybrid("qwen3_5_text")), tiny_transformers_model("llama")
    for model, axis, message in [
        *((hybrid, axis, f"`{axis}` cannot split Qwen3_5ForCausalLM") for axis in ("pp", "ep", "tp")),
        (fla.patch(copy.deepcopy(llama)), "cp", "`cp` cannot split LlamaForCausalLM"),
        (fla.patch(tiny_hybrid("qwen3_5_text"), loss=False), "dp", "`loss=True`"),
        (fla.patch(tiny_hybrid("qwen3_next", output_router_logits=True)), "dp", "`output_router_logits`"),
        (copy.deepcopy(hybrid).to("meta"), "dp", "meta device"),
    ]:
        with pytest.raises(ValueError, match=message):
            parallelize(model, mesh_of(**{axis: 2}))
        assert all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())
    with pytest.raises(TypeError, match=r"`fla\.patch`"):
        parallelize(llama, mesh_of(dp=2))


def match_and_refuse():
    assert_patched_models_match([("qwen3_5_text", {"cp": 2}), ("qwen3_5_text", {"dp": 2}), ("llama", {"dp": 2})])
    refuse()


def test_two_ranks():
    tiny_hybrid("qwen3_5_text")  # skips a release that lacks it
    on_ranks(2, match_and_refuse)


@pytest.mark.slow
def test_data_and_context_parallelism_together():
    kinds = ["qwen3_5", "qwen3_next", "kimi_linear", "bamba", "lfm2"]
    for kind in kinds:
        tiny_hybrid(kind)
    on_ranks(4, assert_patched_models_match, [(kind, {"dp": 2, "cp": 2}) for kind in kinds])
