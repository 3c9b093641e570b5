"""The second promise: the checkpoints, configs and caches of a release open whole, and mean what they meant."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from fla.models.utils import Cache
from tests.compat.freeze import released
from tests.compat.freeze.saved_files import GOLDEN_POSITIONS, PROMPT, continue_from
from tests.support.compare import assert_near
from tests.support.goldens import GOLDENS, load_golden
from tests.support.tiny_models import OLD_CACHE_KEYWORD
from tests.support.tolerances import EXACT

pytestmark = OLD_CACHE_KEYWORD
each_folder = pytest.mark.parametrize("folder", released("saved/*"), ids=lambda x: f"{x.parents[1].name}-{x.name}")
SET_BY_TRANSFORMERS = {"transformers_version", "dtype"}


def parse_config(text):
    """Newer transformers write infinity as {"__float__": "Infinity"}."""
    return json.loads(text, object_hook=lambda entry: float(entry["__float__"]) if "__float__" in entry else entry)


def open_folder(folder):
    """The model, and the ids, mask and logits of the release's own run."""
    expected = load_file(folder / "expected.safetensors")
    return AutoModelForCausalLM.from_pretrained(folder), expected["ids"], expected["mask"], expected["logits"]


@each_folder
def test_a_checkpoint_opens_whole_and_gives_its_logits(folder):
    model, ids, mask, logits = open_folder(folder)
    torch.testing.assert_close(dict(model.state_dict()), load_file(folder / "model.safetensors"), rtol=0, atol=0)
    saved, loaded = map(parse_config, [(folder / "config.json").read_text(), model.config.to_json_string(False)])
    for key in saved.keys() - SET_BY_TRANSFORMERS:
        assert loaded[key] == saved[key], key
    with torch.no_grad():
        found = model(ids, attention_mask=mask, use_cache=False).logits
    assert_near(found[mask.bool()], logits[mask.bool()], EXACT)


@each_folder
@pytest.mark.parametrize("given_the_model", [True, False], ids=["checked", "alone"])
def test_a_cache_opens_whole_and_continues_to_its_logits(folder, given_the_model, tmp_path):
    model, ids, mask, logits = open_folder(folder)
    cache = Cache.load(folder / "cache.safetensors", model if given_the_model else None)
    assert (len(cache), cache.get_seq_length()) == (model.config.num_hidden_layers, PROMPT)
    cache.save(tmp_path / "again")
    for opened in (cache, Cache.load(tmp_path / "again", model)):
        assert_near(continue_from(opened, model, ids, mask), logits[:, PROMPT:], EXACT)


@each_folder
def test_generate_continues_from_a_cache(folder):
    model, ids, mask, logits = open_folder(folder)
    output = model.generate(
        ids[:, : PROMPT + 1],
        attention_mask=mask[:, : PROMPT + 1],
        past_key_values=Cache.load(folder / "cache.safetensors", model),
        max_new_tokens=3,
        min_new_tokens=3,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert_near(output.logits[0], logits[:, PROMPT], EXACT)
    with torch.no_grad():
        whole = model(output.sequences, attention_mask=mask[:, : PROMPT + 4], use_cache=False).logits
    assert_near(torch.stack(output.logits, 1), whole[:, PROMPT:-1], EXACT)


@pytest.mark.parametrize(
    "name, logits",
    [
        pytest.param(name, logits, id=f"{file.parent.name}-{name}")
        for file in released("golden_logits.safetensors")
        for name, logits in sorted(load_file(file).items())
    ],
)
def test_every_model_type_gives_the_logits_of_the_release(name, logits, tmp_path):
    """Both sides ran in float64, so this sees changes that the rounding in upstream's logits would hide."""
    model, ids, _ = load_golden(name, tmp_path)
    # Rotary angles stay in float32, and in bitnet their last bit can move an activation to another 8-bit level.
    tolerance = GOLDENS[name]["tolerance"]["cpu"] if name == "bitnet" else 2e-6
    with torch.no_grad():
        assert_near(model.double()(ids).logits[:, GOLDEN_POSITIONS], logits, tolerance)
