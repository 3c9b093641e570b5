"""Packed documents in patched hybrids, against each document alone in transformers' own code."""

import pytest
import torch
import transformers

import fla
from tests.support.compare import assert_near
from tests.support.patched_hybrids import (
    HYBRIDS,
    IMAGE,
    RELEASE,
    VISION_START,
    named_gradients,
    pair,
    tiny_hybrid,
    tokens,
)
from tests.support.tolerances import PATCHED_HYBRID

LENGTHS = (7, 1, 2, 15)  # the last outgrows the indexers' budget
OTHERS = ("bamba", "qwen4_moe_text", "glm5_next")
# In the tested releases before these, the boundaries do not reach the mixer.
KEYWORDS_SINCE = {"mamba2": (5, 27), "falcon_h1": (5, 17), "zamba2": (5, 6), "granitemoehybrid": (4, 57)}


def documents():
    return [tokens(1, length) for length in LENGTHS]


def flattened(parts, **options):
    collator = transformers.DataCollatorWithFlattening(**options)
    return collator([{"input_ids": part[0].tolist()} for part in parts])


def alone(plain, parts):
    """The logits side by side, and the mean loss over the targets within the documents."""
    logits = [plain(part, use_cache=False).logits for part in parts]
    inputs, targets = torch.cat([x[0, :-1] for x in logits]), torch.cat([part[0, 1:] for part in parts])
    return torch.cat(logits, 1), torch.nn.functional.cross_entropy(inputs, targets)


def assert_apart(plain, patched, parts, inputs):
    logits, loss = alone(plain, parts)
    output = patched(**inputs, skip_logits=False)
    assert_near(output.logits.flatten(0, 1), logits[0], PATCHED_HYBRID)
    assert_near(output.loss, loss, PATCHED_HYBRID)
    gradients = named_gradients(plain, loss)
    for name, gradient in named_gradients(patched, output.loss).items():
        assert_near(gradient, gradients[name], PATCHED_HYBRID, name)


@pytest.mark.parametrize("kind", HYBRIDS)
def test_the_flattening_collator(kind):
    parts = documents()
    if KEYWORDS_SINCE.get(kind, (0, 0)) > RELEASE:
        with pytest.raises(ValueError, match="cannot keep them apart"):
            pair(kind)[1](**flattened(parts))
    else:
        assert_apart(*pair(kind), parts, flattened(parts))


@pytest.mark.parametrize(
    "given", [["cu_seq_lens_q", "cu_seq_lens_k"], ["seq_idx"], ["seq_idx", "position_ids"]], ids=str
)
@pytest.mark.parametrize("kind", ["qwen3_5_text", *(pytest.param(k, marks=pytest.mark.slow) for k in OTHERS)])
def test_each_way_to_give_the_boundaries(kind, given):
    parts = documents()
    inputs = flattened(parts, return_flash_attn_kwargs=True, return_seq_idx=True)
    inputs["position_ids"] = torch.arange(sum(LENGTHS))[None]  # these tell nothing
    ids = inputs["input_ids"]  # as labels, they would cross the boundaries
    assert_apart(*pair(kind), parts, {"input_ids": ids, "labels": ids} | {name: inputs[name] for name in given})


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_5_text", *(pytest.param(k, marks=pytest.mark.slow) for k in OTHERS[1:])])
def test_with_checkpointing_and_several_rows(kind, reentrant):
    (plain, patched), parts = pair(kind), [tokens(1, length) for length in (3, 5, 6, 2)]
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs = {name: x.view(2, 8) for name, x in flattened(parts).items()}
    loss, expected = patched(**inputs).loss, named_gradients(plain, alone(plain, parts)[1])
    patched(tokens(1, 4))  # another call's layout must not reach the backward pass
    loss.backward()
    for name, parameter in patched.named_parameters():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad  # an indexer has none
        assert_near(gradient, expected[name], PATCHED_HYBRID, name)


@pytest.mark.slow
def test_on_the_kernels(kernel_device):
    plain, parts = tiny_hybrid("qwen3_5_text"), documents()
    patched, loss = fla.patch(tiny_hybrid("qwen3_5_text").to(kernel_device)), alone(plain, parts)[1]
    expected, inputs = named_gradients(plain, loss), {name: x.to(kernel_device) for name, x in flattened(parts).items()}
    for name, gradient in named_gradients(patched, patched(**inputs).loss).items():
        assert_near(gradient.cpu(), expected[name], 2e-3, name)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen4_moe_text"])
def test_documents_followed_by_padding(kind):
    (plain, patched), parts = pair(kind), documents()
    inputs = {name: torch.nn.functional.pad(x, (0, 3)) for name, x in flattened(parts).items()}
    mask = inputs["input_ids"] != 0
    output = patched(
        **inputs | {"labels": inputs["input_ids"].masked_fill(~mask, -100)}, attention_mask=mask, skip_logits=False
    )
    logits, loss = alone(plain, parts)
    assert_near(output.logits[:, :-3], logits, PATCHED_HYBRID)
    assert_near(output.loss, loss, PATCHED_HYBRID)


@pytest.mark.parametrize("axes", [3, 4])
def test_the_positions_of_an_image_are_not_boundaries(axes):
    (plain, patched), parts = pair("qwen3_5"), [tokens(1, 9), tokens(1, 7)]
    pixels, grid = torch.randn(2, 16, 24), torch.tensor([[1, 4, 4]])
    logits, positions = [], []
    for part, start, image in zip(parts, (2, 1), pixels, strict=True):
        part[:, start - 1], part[:, start : start + 4] = VISION_START, IMAGE
        marks = {"image_grid_thw": grid, "mm_token_type_ids": (part == IMAGE).long()}
        logits.append(plain(part, pixel_values=image, **marks).logits)
        places = plain.model.get_rope_index(part, **marks)[0]
        positions.append(torch.cat([torch.arange(part.shape[1])[None, None], places])[-axes:])
    ids = torch.cat(parts, 1)
    marks = {"image_grid_thw": grid.repeat(2, 1), "mm_token_type_ids": (ids == IMAGE).long()}
    found = patched(ids, position_ids=torch.cat(positions, 2), pixel_values=pixels.flatten(0, 1), **marks).logits
    assert_near(found, torch.cat(logits, 1), PATCHED_HYBRID)


def test_no_mask_of_all_pairs_is_built():
    patched, masks = pair("qwen3_5_text")[1], []
    layer = patched.model.layers[1]
    layer.register_forward_pre_hook(lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True)
    patched(**flattened(documents()))
    assert [mask.numel() for mask in masks] == [1]
    assert patched.config._attn_implementation == "sdpa"


@pytest.mark.filterwarnings("ignore:.*does not recognise")
@pytest.mark.parametrize(
    "kind, changes, named",
    [
        ("mamba", {}, "Mamba(Mixer|Model,.*) cannot keep them apart"),
        ("qwen3_5_text", {"attention_dropout": 0.1}, "`attention_dropout`"),
    ],
)
def test_what_would_leak_is_refused(kind, changes, named):
    with pytest.raises(ValueError, match=named):
        fla.patch(tiny_hybrid(kind, **changes), loss=False)(**flattened(documents()))


def test_an_indexer_refuses_documents_under_a_finished_mask():
    inputs, mask = flattened(documents()), torch.ones(1, 1, sum(LENGTHS), sum(LENGTHS), dtype=torch.bool)
    with pytest.raises(ValueError, match="an indexer under an `attention_mask`"):
        pair("qwen4_text")[1](**inputs, attention_mask=mask)


def test_documents_are_refused_with_a_cache():
    patched = pair("qwen3_5_text")[1].eval()
    cache = patched(tokens(1, 3), use_cache=True).past_key_values
    with pytest.raises(ValueError, match="cannot be combined with a cache"):
        patched(**flattened(documents()), past_key_values=cache)
    assert cache.get_seq_length() == 3


@pytest.mark.slow
def test_the_packing_of_trl(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizers = pytest.importorskip("tokenizers")
    (plain, patched), parts = pair("qwen3_5_text"), [tokens(1, length) for length in (7, 3, 11)]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(100)}, "1"))
    settings = {"packing": True, "max_length": 32, "max_steps": 1, "use_cpu": True, "bf16": False, "report_to": []}
    trainer = trl.SFTTrainer(
        patched,
        trl.SFTConfig(tmp_path, save_strategy="no", **settings),
        train_dataset=datasets.Dataset.from_dict({"input_ids": [part[0].tolist() for part in parts]}),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2"),
    )
    assert len(trainer.train_dataset) == 1
    assert_near(torch.tensor(trainer.train().training_loss), alone(plain, parts)[1].detach(), PATCHED_HYBRID)
