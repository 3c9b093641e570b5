"""Default `target_modules` for PEFT, which looks them up by model type. Standard library only."""

import sys
from types import ModuleType

from fla._catalog import MODEL_TYPES

PEFT_CONSTANTS = "peft.utils.constants"
# The queries and values, as for transformers' models, or the projections that stand for them.
_TARGETS = ("q_proj", "v_proj", "r_proj", "in_proj", "i_proj")
_NESTED_TARGETS = {  # where those names hold several modules
    "mla": ("kv_proj.2", "o_proj"),
    "mom": ("q_proj", "o_proj"),
    "rwkv6": ("r_proj.linear", "v_proj.linear"),
}
_model_types = set(MODEL_TYPES)


def offer_targets(constants: ModuleType) -> None:
    """Adds our types to the table of each method that adapts the queries and values of Llama."""
    for name, table in vars(constants).items():
        if name.endswith("_TARGET_MODULES_MAPPING") and table.get("llama") == ["q_proj", "v_proj"]:
            for model_type in _model_types:
                table.setdefault(model_type, list(_NESTED_TARGETS.get(model_type, _TARGETS)))


def add_model_type(model_type: str) -> None:
    """Gives a user's type the same defaults, whether or not PEFT has been imported yet."""
    _model_types.add(model_type)
    if PEFT_CONSTANTS in sys.modules:
        offer_targets(sys.modules[PEFT_CONSTANTS])
