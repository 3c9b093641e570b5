"""The options of bitnet, mla, yoco, cat and attention residuals that no golden checkpoint reaches."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from fla.layers import MultiheadLatentAttention, YOCOCrossAttention, YOCOGatedRetention, YOCOSharedKVBuilder
from fla.models.utils import Cache
from fla.modules import BitLinear, FusedBitLinear
from fla.ops.attnres import fused_attnres, naive_attnres
from tests.models.case import Case
from tests.support.compare import assert_near
from tests.support.tiny_models import OLD_CACHE_KEYWORD, uncached
from tests.support.tolerances import EXACT

pytestmark = OLD_CACHE_KEYWORD
YARN = {"rope_type": "yarn", "factor": 40.0, "mscale_all_dim": 0.7, "original_max_position_embeddings": 64}


def rms(x, weight=1, eps=1e-5):
    return weight * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def turned(x, frequencies):
    """Interleaved rotary on [B, T, H, d]."""
    angle = torch.arange(x.shape[1])[:, None, None] * frequencies
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angle), angle)).flatten(-2)


@pytest.mark.parametrize("op", [fused_attnres, naive_attnres])
def test_attnres(op):
    query, weight, last, *sources = inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [8] * 3 + [(2, 5, 8)] * 3
    ]
    stacked = torch.stack(sources)
    p = (0.5 * rms(stacked, weight, 0.1) @ query).softmax(0)
    wanted = rms((p[..., None] * stacked).sum(0), last, 0.1)
    o, weights = op(query, sources, weight, last, 0.1, 0.5, True)
    torch.testing.assert_close((o, weights), (wanted, p))
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), inputs) for x in (o, wanted)))
    assert not weights.requires_grad
    with pytest.raises(ValueError, match="residuals"):
        op(query, [], weight)


def test_attention_residuals_call_a_scorer_that_has_a_hook():
    model, ids = (case := Case("transformer")).model(attnres_block_size=2), case.tokens(1)
    plain, calls = uncached(model, ids), []
    model.model.res_proj.register_forward_hook(lambda *_: calls.append(1))
    assert_near(uncached(model, ids), plain, EXACT)
    assert calls


@pytest.mark.parametrize(("kind", "rounded"), [(BitLinear, [127.0, 2, -0, 4]), (FusedBitLinear, [127.0, 3, -1, 4])])
def test_bitlinear_rounds_adds_its_bias_and_passes_gradients_straight(kind, rounded):
    layer, x = kind(4, 2, bias=True), torch.tensor([[127, 2.5, -0.5, 3.5]], requires_grad=True)
    layer.norm = torch.nn.Identity()
    layer.weight.data = torch.tensor([[0.5, -3, 2.5, 6], [-1.5, 0, 1.25, -1.25]])
    ternary, rounded = 2 * torch.tensor([[0.0, -1, 1, 1], [-1, 0, 1, -1]]), torch.tensor([rounded])
    (y := layer(x)).sum().backward()
    torch.testing.assert_close(y, rounded @ ternary.T + layer.bias)
    torch.testing.assert_close((x.grad[0], layer.weight.grad), (ternary.sum(0), rounded.expand(2, 4)))


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_mla_scales_scores_in_the_layer_but_not_in_the_model(key, tmp_path):
    scaled, plain = (MultiheadLatentAttention(32, 2, None, 8, 16, 8, 8, None, rope_scaling=x) for x in (YARN, None))
    plain.load_state_dict(scaled.state_dict())
    plain.q_proj.weight.data *= (1 + 0.07 * math.log(40)) ** 2
    x = torch.randn(2, 9, 32)
    assert_near(scaled(x, None)[0], plain(x, None)[0], EXACT)

    model, ids = (case := Case("mla")).model(), case.tokens(1)
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_diff_dict() | {key: YARN}))
    with pytest.warns(UserWarning, match="`rope_scaling` has no effect") as caught:
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert sum("rope_scaling" in str(warning.message) for warning in caught) == 1
    assert_near(uncached(loaded, ids), uncached(model, ids), 1e-6)


def test_gated_retention():
    layer = YOCOGatedRetention("chunk", 16, 2, 100.0, "yoco", gate_logit_normalizer=4, layer_idx=0)
    for parameter in layer.parameters():
        parameter.data.normal_(0, 0.3)
    x, state, outputs = torch.randn(1, 9, 16), torch.zeros(1, 2, 8, 8), []
    q, k, v, gate = (getattr(layer, f"{name}_proj")(x).unflatten(-1, (2, 8)) for name in "qkvg")
    q, k = (turned(part, 100 ** -(torch.arange(4) / 3)) for part in (q, k))
    for t, decay in enumerate((layer.gk_proj(x).sigmoid() ** 0.25).unbind(1)):
        state = decay[..., None, None] * state + v[:, t, :, :, None] * k[:, t, :, None]
        outputs.append((state * q[:, t, :, None]).sum(-1) / 8**0.5)
    o, _, cache = layer(x, past_key_values=Cache(), use_cache=True)
    assert_near(o, layer.o_proj((rms(torch.stack(outputs, 1), eps=1e-6) * F.silu(gate)).flatten(2)), EXACT)
    assert_near(cache[0]["recurrent_state"], state, EXACT)


@pytest.mark.parametrize("window", [None, 3])
def test_cross_attention_alone_with_a_cache_and_a_mask(window):
    builder = YOCOSharedKVBuilder(32, 4, 2, True, layer_idx=0)
    layer, x = YOCOCrossAttention(32, 4, 2, True, True, window), torch.randn(2, 9, 32)
    mask = torch.tensor([[0, 0, 1, 1, 0, 1, 1, 1, 0], [1] * 9]).bool()

    def reference(x):
        m, frequencies = rms(x, eps=1e-6), 1e4 ** -(torch.arange(4) / 4)
        q = turned(rms(layer.q_proj(x).unflatten(-1, (4, 8))), frequencies)
        k, v = (part(m).unflatten(-1, (2, 8)).repeat_interleave(2, 2) for part in (builder.k_proj, builder.v_proj))
        visible = torch.ones(x.shape[1], x.shape[1]).tril().triu(1 - (window or 9)).log()
        p = (torch.einsum("bthd,bshd->bhts", q, turned(k, frequencies)) / 8**0.5 + visible).softmax(-1)
        return layer.o_proj(torch.einsum("bhts,bshd->bthd", p, v).flatten(2))[0]

    cache, outputs = Cache(), []
    for start, end in ((0, 5), (5, 6), (6, 9)):
        k, v, _ = builder(x[:, start:end], mask[:, :end], cache, True)
        o, weights = layer(x[:, start:end], k, v, mask[:, :end], True)
        assert k.shape == v.shape == (2, end, 2, 8) and weights is None
        outputs.append(o)
    wanted = torch.cat([reference(row[real][None]) for row, real in zip(x, mask, strict=True)])
    assert_near(torch.cat(outputs, 1)[mask], wanted, EXACT)


@pytest.mark.parametrize("changes", [{}, {"attnres_block_size": 2}, {"num_self_decoder_layers": 4}])
@torch.no_grad()
def test_skip_cross_decoder(changes):
    model, ids = (case := Case("yoco", length=9)).model(**changes), case.tokens(2)
    mask = torch.tensor([[0, 1, 1, 1, 1, 1, 1, 0, 0], [1] * 9])
    wanted = torch.cat([uncached(model, ids[:1, 1:7])[:, -1:], uncached(model, ids[1:])[:, -1:]])
    assert_near(model(ids, mask, use_cache=False, skip_cross_decoder=True).logits, wanted, EXACT)
    cache = model(ids[:, :4], mask[:, :4], skip_cross_decoder=True).past_key_values
    assert_near(model(ids[:, 4:], mask, past_key_values=cache, skip_cross_decoder=True).logits, wanted, EXACT)
    for refused in ({"labels": ids}, {"output_hidden_states": True}):
        with pytest.raises(ValueError, match="skip_cross_decoder"):
            model(ids, skip_cross_decoder=True, **refused)
    lengths = []
    model.model.norm.register_forward_hook(lambda _, inputs, output: lengths.append(output.shape[1]))
    model.generate(ids, attention_mask=mask, max_new_tokens=2)
    assert lengths == [1, 1]


def test_yoco_attention_residuals_run_through_both_halves():
    model, ids = (case := Case("yoco")).model(attnres_block_size=1).model, case.tokens(1)
    sources = [8 * model.embeddings(ids)]

    def mixed(owner, prefix):
        query, weight = (getattr(owner, f"{prefix}res_{name}").weight for name in ("proj", "norm"))
        return naive_attnres(query, sources, weight)

    for index, block in enumerate([*model.self_layers, *model.cross_layers]):
        if index <= 2:
            shared = model.shared_kv_builder(mixed(model, "shared_kv_"))[:2] if index == 2 else ()
        sources.append(block.attn(block.attn_norm(mixed(block, "attn_")), *shared)[0])
        sources.append(block.mlp(block.mlp_norm(mixed(block, "mlp_"))))
    assert_near(model(ids).last_hidden_state, model.norm(mixed(model, "")), EXACT)


def test_yoco_starts_at_its_own_scales():
    weights = AutoModelForCausalLM.from_config(Case("yoco").config()).model.state_dict()
    for key, deviation in (("embeddings", 64**-0.5), ("cross_layers.0.mlp.down_proj", (3 * 256) ** -0.5)):
        assert weights[f"{key}.weight"].std().item() == pytest.approx(deviation, rel=0.05)


@pytest.mark.parametrize("size", [1, 3, 7])
def test_cat_resamples_its_projection_for_smaller_chunks(size, monkeypatch):
    case = Case("cat", changes={"qk_norm": True, "qkv_bias": True, "num_kv_heads": 1})
    model, small, ids = case.model(), case.model(max_chunk_size=size), case.tokens(2)
    weights = {key: x[: size + 1] if "adaptive" in key else x for key, x in model.state_dict().items()}
    key = "model.compressor.proj_fx.weight"
    weights[key] = F.interpolate(weights[key][None].double(), 32 * size, mode="linear", align_corners=False)[0]
    small.load_state_dict(weights)
    wanted = uncached(small, ids)
    monkeypatch.setattr("fla.models.base.cat_compressor._SLOTS_AT_ONCE", 16)
    output = model(ids, chunk_size=size, output_hidden_states=True)
    assert_near(output.logits, wanted, EXACT)
    assert torch.equal(output.hidden_states[0][:, : size - 1], model.model.embeddings(ids[:, : size - 1]))


def test_cat_cycles_through_chunk_sizes_in_training_and_saves_its_place(tmp_path):
    model, ids = (case := Case("cat")).model().train(), case.tokens(1)
    for size in (2, 4, 8, 2):
        assert torch.equal(model(ids).logits, model(ids, chunk_size=size).logits)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).train()
    assert_near(loaded(ids).logits, model(ids, chunk_size=4).logits, 1e-6)


def test_cat_refusals():
    model, ids = (case := Case("cat")).model(max_position_embeddings=23), case.tokens(1)
    assert model(ids[:, : model.model.longest_sequence]).logits.shape[1] == 16
    with pytest.raises(ValueError, match="max_position_embeddings"):
        model(ids[:, :17])
    with pytest.raises(ValueError, match="chunk_size"):
        model(ids, chunk_size=9)
    with pytest.raises(NotImplementedError, match="inputs_embeds"):
        model(inputs_embeds=torch.zeros(1, 4, 64))
    with pytest.raises(ValueError, match="dim_fx"):
        case.config(dim_fx=32)


def test_whole_floats_inside_options_are_integers():
    config = Case("yoco").config()
    layers = Case("yoco").model(self_decoder_attn=config.self_decoder_attn | {"conv_size": 3.0, "use_short_conv": True})
    assert {module.kernel_size for module in layers.modules() if isinstance(module, torch.nn.Conv1d)} == {(3,)}
    attn = Case("gated_deltanet").config(attn={"layers": [1.0], "num_heads": 4.0, "rope_theta": 500.0}).attn
    assert json.dumps([attn["layers"], attn["num_heads"], attn["rope_theta"]]) == "[[1], 4, 500.0]"


@pytest.mark.parametrize("changes", [{"initializer_range": math.nan}, {"hidden_ratio": math.inf}])
def test_numbers_must_be_finite(changes):
    with pytest.raises(ValueError, match=f"`{next(iter(changes))}` must be finite"):
        Case("gated_deltanet").config(**changes)
