"""Registers our default LoRA targets with PEFT, and has "all-linear" include experts. Standard library only."""

import sys
import warnings
from functools import wraps
from types import ModuleType
from typing import Any

from fla._catalog import MODEL_TYPES

PEFT_CONSTANTS = "peft.utils.constants"
PEFT_TUNERS = "peft.tuners.tuners_utils"
# The queries and values, as for transformers' models, or the projections that stand for them.
_TARGETS = ("q_proj", "v_proj", "r_proj", "in_proj", "i_proj")
_NESTED_TARGETS = {  # where those names hold several modules, or something else
    "iso_kdn": ("q_proj", "v_proj"),
    "mla": ("kv_proj.2", "o_proj"),
    "mom": ("q_proj", "o_proj"),
    "rwkv6": ("r_proj.linear", "v_proj.linear"),
}
# Options of `LoraConfig` that PEFT refuses, or does not apply, where it adapts a bare parameter.
_ONLY_FOR_MODULES = (
    "lora_dropout",
    "lora_bias",
    "fan_in_fan_out",
    "exclude_modules",
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "velora_config",
    "kasa_config",
    "monteclora_config",
)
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


def offer_experts(tuners: ModuleType) -> None:
    """Makes `target_modules="all-linear"` reach our routed experts, which are stacked parameters and no modules."""
    inject = tuners.BaseTuner.inject_adapter

    @wraps(inject)
    def inject_adapter(self: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        _add_experts(self.peft_config[adapter_name], model)
        return inject(self, model, adapter_name, *args, **kwargs)

    tuners.BaseTuner.inject_adapter = inject_adapter


def _add_experts(config: Any, model: Any) -> None:
    moe, targets = sys.modules.get("fla.modules.moe"), getattr(config, "target_modules", None)
    if moe is None or str(targets).lower() != "all-linear" or getattr(config, "target_parameters", None) is not None:
        return
    experts = [module for module in model.modules() if isinstance(module, moe.Experts)]
    names = sorted({f"experts.{name}" for module in experts for name, _ in module.named_parameters(recurse=False)})
    if not names:
        return
    obstacles = [f"`{name}`" for name in _ONLY_FOR_MODULES if getattr(config, name, None)]
    if getattr(config, "init_lora_weights", True) not in (True, False, "gaussian"):
        obstacles.append("`init_lora_weights`")
    if config.peft_type != "LORA" or not hasattr(config, "target_parameters"):
        obstacles = [type(config).__name__]
    if obstacles:
        message = f"'all-linear' leaves the routed experts out, since PEFT cannot adapt them with {obstacles[0]}"
        warnings.warn(message, stacklevel=1)
    else:
        config.target_parameters = names
