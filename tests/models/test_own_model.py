"""Models that users build on the base classes."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.utils import find_labels

import fla.models
from fla._catalog import MODELS
from fla.layers import GatedDeltaNet, Mixer
from fla.models.base import Block, CausalLM, Decoder, DecoderConfig
from fla.models.utils import Cache
from fla.ops.simple_gla import SIMPLE_GLA
from fla.serving import Engine
from tests.support.compare import assert_near
from tests.support.tolerances import EXACT

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "vocab_size": 10, "intermediate_size": 8}


class Biased(Mixer):
    """Has no parameter of its own."""

    def __init__(self, hidden_size, layer_idx=None):
        super().__init__(layer_idx)
        self.gate = nn.Linear(hidden_size, hidden_size)
        self.other = nn.Linear(hidden_size, hidden_size)

    def reset_parameters(self):
        self.gate.bias.data.fill_(4)
        self.other.bias.data.fill_(5)

    def mix(self, x, state):
        return self.gate(x) * self.other(x)


def language_model(mixer, **fields):
    config = type("OwnConfig", (DecoderConfig,), {"__annotations__": dict.fromkeys(fields, int), **fields})
    config.model_type = "own"

    class OwnBlock(Block):
        def build_mixer(self, config, layer_idx):
            return config.build(mixer, layer_idx)

    class OwnModel(Decoder):
        config_class = config
        block_class = OwnBlock

    class OwnForCausalLM(CausalLM):
        model_class = OwnModel

        def temperature(self):
            return self.config.read_after_building

    return OwnForCausalLM(config(**SIZES))


def test_reset_parameters_may_set_a_childs_bias():
    built = language_model(Biased)
    with torch.device("meta"):
        late = language_model(Biased)
    late.to_empty(device="cpu").post_init()
    for model in (built, late):
        assert model.model.layers[0].attn.gate.bias.eq(4).all()


def test_reset_parameters_spares_the_children_that_were_loaded(tmp_path):
    model = language_model(Biased)
    model.model.layers[0].attn.gate.bias.data.fill_(-1)
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    kept = {key: x.clone() for key, x in tensors.items() if ".other." not in key}
    save_file(kept, tmp_path / "model.safetensors", {"format": "pt"})
    mixer = type(model).from_pretrained(tmp_path).model.layers[0].attn
    assert mixer.gate.bias.eq(-1).all() and mixer.other.bias.eq(5).all()


def test_a_misnamed_field_is_an_error():
    with pytest.raises(ValueError, match=r"nothing reads the field `n_heads`.*`num_heads`"):
        language_model(GatedDeltaNet, n_heads=2, head_dim=8)


def test_any_other_unread_field_warns():
    with pytest.warns(UserWarning, match="nothing reads the field `run_number`"):
        language_model(Biased, run_number=2)


@pytest.mark.filterwarnings("error")
def test_fields_that_a_constructor_or_later_code_reads_are_accepted():
    model = language_model(GatedDeltaNet, num_heads=2, head_dim=8, read_after_building=3)
    assert (model.model.layers[0].attn.num_heads, model.temperature()) == (2, 3)


def test_trainer_finds_only_labels():
    assert find_labels(fla.models.GatedDeltaNetForCausalLM) == ["labels"]


def test_every_config_and_model_has_a_docstring():
    assert not [name for names in MODELS.values() for name in names if not getattr(fla.models, name).__doc__]


class Primed(Mixer):
    """Starts each sequence from a learned state."""

    def __init__(self, hidden_size, layer_idx=None):
        super().__init__(layer_idx)
        self.first = nn.Parameter(torch.empty(1, 1, hidden_size, hidden_size))

    def reset_parameters(self):
        nn.init.normal_(self.first)

    def mix(self, x, state):
        x = x[:, :, None]
        return state.recur(SIMPLE_GLA, x, x, x, initial_state=self.first)[:, :, 0]


def test_a_recurrence_starts_from_a_parameter():
    layer, x, cache = Primed(16, 0), torch.randn(2, 7, 16), Cache()
    layer.reset_parameters()
    expected = ((x @ x.mT).tril() @ x + x @ layer.first[0]) / 4
    assert_near(layer(x)[0], expected, EXACT)
    assert_near(*(torch.autograd.grad(y.sum(), layer.first)[0] for y in (layer(x)[0], expected)), EXACT)
    cache.activate_past_recording()
    layer(x[:, :5], past_key_values=cache, use_cache=True)
    cache.crop(3)
    assert_near(layer(x[:, 3:], past_key_values=cache)[0], expected[:, 3:], EXACT)
    assert_near(layer(x, past_key_values=cache, reset_rows=torch.tensor([True, True]))[0], expected, EXACT)


def test_a_learned_first_state_generates_and_is_refused_by_the_engine():
    model, ids = language_model(Primed).eval(), torch.tensor([[3, 4, 5]])
    output = model.generate(ids, max_new_tokens=3, eos_token_id=None, output_logits=True, return_dict_in_generate=True)
    assert_near(torch.stack(output.logits, 1), model(output.sequences[:, :-1]).logits[:, 2:], EXACT)
    for prompt in ([3], [3, 4]):
        with pytest.raises(NotImplementedError, match="`initial_state`"):
            Engine(model, max_running=1).generate([prompt], max_new_tokens=1)
