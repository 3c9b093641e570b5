"""The names that code written for flash-linear-attention 0.6.0 imports, and the parameters that it passes by position.

A line of interface.txt is a path, its first parameters, and those of its `forward`. Keyword-only ones follow a star.
"""

import inspect
import json
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch

import fla
from fla._catalog import MODEL_TYPES
from fla.models import MomForCausalLM, YOCOForCausalLM
from tests.models.case import Case

LINES = (Path(__file__).parent / "interface.txt").read_text().splitlines()


@pytest.mark.parametrize("package", ["fla.ops", "fla.modules", "fla.layers", "fla.models"])
def test_names_import_and_take_their_parameters_in_order(package):
    lines = [line for line in LINES if line.startswith(f"{package}.")]
    assert lines
    for line in lines:
        module, _, name = line.partition("(")[0].rpartition(".")
        found = getattr(import_module(module), name)
        assert package == "fla.ops" or found is getattr(import_module(package), name), line
        methods = [found.__init__, getattr(found, "forward", None)] if inspect.isclass(found) else [found]
        for method, listed in zip(methods, re.findall(r"\((.*?)\)", line), strict=False):
            ordered, _, named = (part.split() for part in listed.partition("*"))
            parameters = dict(inspect.signature(method).parameters)
            parameters.pop("self", None)
            positional = [key for key, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD]
            assert positional[: len(ordered)] == ordered and set(named) <= set(parameters), line


@pytest.mark.filterwarnings("ignore:.*checkpoints were trained with")
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_switch_of_a_config_survives_saving(model_type):
    kind = getattr(fla.models, f"{MODEL_TYPES[model_type][1]}Config")
    defaults = {name: field.default for name, field in kind._fields.items()} | {"output_attentions": False}
    bound = {"fuse_linear_cross_entropy", "safe_gate", *kind.lacks}  # these depend on another field, or are refused
    flipped = {name: not value for name, value in defaults.items() if type(value) is bool and name not in bound}
    loaded = kind.from_dict(json.loads(kind(**flipped).to_json_string()))
    assert {name: getattr(loaded, name) for name in flipped} == flipped


def test_forward_shows_the_defaults_of_its_type():
    mom, yoco = (inspect.signature(kind.forward).parameters for kind in (MomForCausalLM, YOCOForCausalLM))
    assert (mom["num_logits_to_keep"].default, mom["logits_to_keep"].default) == (0, None)
    assert yoco["skip_cross_decoder"].default is False
    defaults = [parameter.default for parameter in mom.values() if parameter.kind == parameter.POSITIONAL_OR_KEYWORD][
        2:-1
    ]
    assert Case("mom").model()(torch.ones(1, 5, dtype=torch.long), *defaults, 3).logits.shape[1] == 3


@pytest.mark.parametrize(
    "model_type, field",
    [
        ("gated_deltanet", "conv_size"),
        ("gsa", "gate_logit_normalizer"),
        ("rwkv7", "v_low_rank_dim"),
        ("mla", "kv_lora_rank"),
        ("cat", "compressor_num_layers"),
        ("precond_kda", "a_log_init_lower"),
    ],
)
def test_a_negative_size_is_named(model_type, field):
    with pytest.raises(ValueError, match=f"`{field}`"):
        Case(model_type).model(**{field: -1})
