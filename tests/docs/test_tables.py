"""The manual's tables of models and of ops are complete, and the sizes that they give are true."""

import re

import torch

from fla._catalog import LAYERS, MODEL_TYPES, OPS
from fla.layers import Mixer
from fla.utils.tree import map_tensors
from tests.models.table import PLAIN, each
from tests.support.manual import PAGES
from tests.support.tiny_models import OLD_CACHE_KEYWORD

pytestmark = OLD_CACHE_KEYWORD
TOKENS = 5  # within every window
# These make the symbols differ from each other, in the configs that have them.
UNEQUAL = {"num_kv_heads": 1, "num_v_heads": 4, "expand_v": 2, "num_slots": 8, "state_size": 8, "v_head_dim": 24}
SYMBOLS = {
    "H": "num_v_heads num_heads",
    "G": "num_kv_heads n_groups num_heads",
    "K": "head_k_dim state_size qk_head_dim expand_ratio head_dim",
    "V": "head_v_dim v_head_dim head_dim",
    "D": "hidden_size",
    "E": "intermediate_size input_dim",
    "M": "num_slots num_memories",
    "kv_lora_rank": "kv_lora_rank",
    "qk_rope_head_dim": "qk_rope_head_dim",
}


def rows(page, first_column):
    """For each cell of the table, what it has in backquotes."""
    lines = PAGES[page].split(f"\n| {first_column} |")[1].split("\n\n")[0].splitlines()[2:]
    return [[re.findall("`(.*?)`", cell) for cell in line.split("|")[1:-1]] for line in lines]


def column(table, index):
    return [name for row in table for name in row[index]]


def test_the_tables_name_every_type_layer_and_family():
    models = rows("models", "Type")
    assert sorted(column(models, 0)) == sorted(MODEL_TYPES)
    assert set(column(models, 2)) == {name for names in LAYERS.values() for name in names} - {
        "Mixer",
        "TensorParallelPlan",
    }
    assert set(column(models, 3)) <= set(OPS)
    assert sorted(column(rows("ops", "Module"), 0)) == sorted(OPS)


def stored_numbers(state):
    """Without the windows of convolutions. RWKV's last input [N, D] counts."""
    sizes = []
    for key, value in state.items():
        map_tensors(lambda x, key=key: sizes.append(0 if key == "conv_state" and x.ndim > 2 else x.numel()), value)
    return sum(sizes)


@each(PLAIN)
@torch.no_grad()
def test_state_size(case):
    (cell,) = [row[4] for row in rows("models", "Type") if row[0] == [case.model_type]]
    fields = case.config()._fields
    fields = fields.keys() - ({"num_kv_heads"} if "num_v_heads" in fields else set())  # a type with both takes one
    model = case.model(**{name: value for name, value in UNEQUAL.items() if name in fields})
    cache = model(case.tokens(1)[:, :TOKENS], use_cache=True).past_key_values
    for index in range(len(cache)):
        mixers = [module for module in model.modules() if isinstance(module, Mixer) and module.layer_idx == index]
        values = {"T": TOKENS}
        for symbol, names in SYMBOLS.items():
            found = [vars(mixer)[name] for name in names.split() for mixer in mixers if vars(mixer).get(name)]
            values[symbol] = found[0] if found else float("nan")
        sizes = [eval(re.sub(r"(?<=[\w)]) (?=[\w(])", "*", formula), values) for formula in cell]
        assert stored_numbers(cache[index]) in sizes
