"""`config.moe` and `config.attn_options`."""

import copy
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from fla.layers import Attention
from fla.modules.moe import MoE, expert_loads
from tests.models.case import Case
from tests.models.table import PLAIN, each
from tests.support.compare import assert_near
from tests.support.tiny_models import OLD_CACHE_KEYWORD, gradients, in_pieces, tiny_config, tiny_model, tokens, uncached

pytestmark = OLD_CACHE_KEYWORD
MOE = {"num_experts": 4, "top_k": 2, "intermediate_size": 16, "aux_loss_scale": 0.5}


@each(PLAIN)
def test_every_type_takes_experts(case):
    model, ids = case.model(moe=MOE | {"layers": [1]}), case.tokens(2)
    (moe,) = (module for module in model.modules() if isinstance(module, MoE))
    assert_near(in_pieces(model, ids, [case.length - 1, 1]), uncached(model, ids), case.tolerance)
    output = model(ids, labels=ids, output_router_logits=True, use_cache=False)
    assert expert_loads(model, output.router_logits).sum() == 2 * ids.numel()
    assert torch.autograd.grad(output.aux_loss, moe.router.weight, retain_graph=True)[0].any()
    assert torch.autograd.grad(output.loss, moe.experts.down_proj)[0].any()


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_the_balancing_loss_counts_real_tokens(scoring):
    model, ids = tiny_model(moe=MOE | {"scoring": scoring}), tokens(1, 9)
    padded, mask = torch.cat([tokens(1, 4), ids], 1), (torch.arange(13) >= 4)[None]
    assert model(ids).router_logits is None
    output = model(padded, mask, labels=padded.masked_fill(torch.arange(13) <= 4, -100), output_router_logits=True)
    logits = torch.cat(model(ids, output_router_logits=True).router_logits)
    scores = logits.exp() if scoring == "softmax" else logits.sigmoid()
    chosen = logits.topk(2).indices.flatten().bincount(minlength=4) / len(logits)
    balance = 4 * (chosen * (scores / scores.sum(1, keepdim=True)).mean(0)).sum()
    assert_near(output.aux_loss, balance, 1e-5)
    entropy = torch.nn.functional.cross_entropy(uncached(model, ids)[0, :-1], ids[0, 1:])
    assert_near(output.loss, entropy + 0.5 * balance, 1e-5)


def test_the_correction_bias_loads_in_float32_and_starts_at_zero(tmp_path):
    moe = MOE | {"correction_bias": True}
    model = tiny_model(moe=moe)
    model.model.layers[0].mlp.router.correction_bias.fill_(1.001)
    model.bfloat16().save_pretrained(tmp_path / "with")
    tiny_model(moe=MOE).save_pretrained(tmp_path / "without")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "with", torch_dtype=torch.bfloat16)
    assert torch.equal(loaded.model.layers[0].mlp.router.correction_bias, torch.full([4], 1.001))
    added = AutoModelForCausalLM.from_pretrained(tmp_path / "without", moe=moe)
    with torch.device("meta"):
        fresh = type(model)(model.config)
    for x in fresh.to_empty(device="cpu").state_dict().values():
        x.fill_(torch.nan)
    fresh.post_init()
    for other in (added, fresh):
        assert torch.equal(other.model.layers[0].mlp.router.correction_bias, torch.zeros(4))
    assert fresh.model.layers[0].mlp.experts.down_proj.std().item() == pytest.approx(0.15, rel=0.1)


@pytest.mark.slow
def test_experts_compile_whole():
    torch.compiler.reset()
    case = Case("transformer", changes={"moe": MOE | {"num_groups": 2, "shared_size": 8}})
    compiled = copy.deepcopy(model := case.model())
    compiled.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    for turn, length in enumerate((11, 70)):
        ids = replace(case, length=length).tokens(2)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            found = gradients(compiled, ids)
        torch.testing.assert_close(found, gradients(model, ids), rtol=1e-3, atol=1e-5)


def test_later_attention_options_win_and_unknown_keys_of_attn_stay_idle():
    options = [{"head_dim": 8.0, "window_size": 4}, {"layers": [2], "window_size": None, "rotary_dim": 0}]
    attn = {"layers": [0, 2], "num_heads": 3, "qk_norm": True}
    with pytest.warns(UserWarning, match="unknown key 'qk_norm': move it to `attn_options`"):
        model = tiny_model("hybrid", attn=attn, attn_options=options)
    layers = [layer for layer in model.modules() if isinstance(layer, Attention)]
    found = [(layer.head_dim, layer.window_size, layer.rotary is None, layer.qk_norm) for layer in layers]
    assert found == [(8, 4, False, False), (8, None, True, False)]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"moe": MOE | {"topk": 2}}, "unknown key 'topk'"),
        ({"moe": {"num_experts": 4}}, "needs the key 'top_k'"),
        ({"moe": MOE | {"layers": [3]}}, r"moe\['layers'\]"),
        ({"moe": MOE | {"normalize": "no"}}, "normalize"),
        ({"moe": MOE | {"aux_loss_scale": -1}}, "aux_loss_scale"),
        ({"moe": [MOE]}, "`moe` must be a dict"),
        ({"attn_options": {"window": 4}}, "unknown key 'window'"),
        ({"attn_options": {"layers": [1], "qk_norm": True}}, r"layers that have `Attention`, \[0, 2\]"),
        ({"attn_options": {"qk_norm": True}, "attn": None}, "layers that have `Attention`"),
        ({"attn_options": {"rotary_dim": 18}}, "rotary_dim"),
        ({"attn_options": {"rope_scaling": {"rope_type": "yarn", "factor": 2}}}, "original_max_position_embeddings"),
        ({"attn_options": {"rope_scaling": {"rope_type": "linear", "factor": 0}}}, "factor"),
    ],
)
def test_bad_fields(changes, named):
    with pytest.raises(ValueError, match=named):
        AutoModelForCausalLM.from_config(tiny_config("hybrid", **changes))
