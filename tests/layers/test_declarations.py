"""What layers declare about themselves: their arguments, their extra inputs and their tensor-parallel plans."""

import inspect
import re
from functools import partial

import pytest
import torch

from fla import layers
from fla.distributed import tensor
from fla.layers import HGRNAttention, Mixer

PUBLIC = {name: getattr(layers, name) for name in layers.__all__}
MIXERS = {name: kind for name, kind in PUBLIC.items() if issubclass(kind, Mixer) and kind is not Mixer}
PLANNED = ["Attention", "Comba", "DeltaNet", "GatedDeltaNet", "GatedDeltaNet2", "GatedLinearAttention"]
PLANNED += ["KimiDeltaAttention", "Mamba2", "MultiheadLatentAttention", "SimpleGatedLinearAttention"]
PLANNED += ["GatedKalmaNet", "GatedSlotAttention2", "IsotropicKalmanDeltaNetwork"]


@pytest.mark.parametrize("name", MIXERS)
def test_each_argument_is_described_by_the_layer_or_a_base(name):
    kind = MIXERS[name]
    docstrings = [vars(base)["__doc__"] or "" for base in kind.__mro__ if issubclass(base, Mixer)]
    described = set(re.findall(r"^\s+\**(\w+): ", "\n".join(docstrings), re.MULTILINE))
    assert docstrings[0] and set(inspect.signature(kind).parameters) <= described


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("name", PLANNED)
def test_a_plan_covers_the_optional_parts(name, flipped):
    parameters = inspect.signature(MIXERS[name]).parameters
    options = {key: p.default != flipped for key, p in parameters.items() if isinstance(p.default, bool)}
    needs = {"n_groups": 2, "lower_bound": -1.0, "q_lora_rank": None if flipped else 8}
    with torch.device("meta"):
        layer = MIXERS[name](**options, **{key: value for key, value in needs.items() if key in parameters})
    check = partial(tensor._check_layer, layer, layer.tp_plan())
    check(ranks=2)
    with pytest.raises(ValueError, match="do not divide"):
        check(ranks=7)


class Scaled(Mixer):
    def mix(self, x, state, factor=1):
        return factor * x


class ScaledByMixin:
    def mix(self, x, state, factor=1):
        return factor * x


class Mixed(ScaledByMixin, HGRNAttention):
    pass


class Declared(Mixer):
    extra_inputs = ("factor",)

    def mix(self, x, state, **inputs):
        return inputs["factor"] * x


class Inheriting(Declared):
    pass


@pytest.mark.parametrize("build", [Scaled, partial(Mixed, hidden_size=4), Declared, Inheriting])
def test_mix_gets_its_extra_inputs_whether_or_not_they_are_declared(build):
    x = torch.randn(1, 3, 4)
    with pytest.warns(UserWarning, match="unknown keyword `other`"):
        assert torch.equal(build()(x, factor=3, other=1)[0], 3 * x)
