"""What a row of the table of model cases holds, and the table: the `CASES` of every `cases_*.py` file here."""

import json
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import torch

import fla
from fla._catalog import MODEL_TYPES
from tests.support.tolerances import EXACT, MODEL_BFLOAT16

HERE = Path(__file__).parent
VOCABULARY = 64
HYBRID = {"attn": {"layers": [1], "num_heads": 4, "num_kv_heads": 2, "window_size": 8}}


@dataclass
class Case:
    """A tiny model: the config of its type's golden checkpoint, with `changes`."""

    model_type: str
    variant: str = ""  # a variant runs the first few tests of the contract only, without `whole_contract`
    changes: dict = field(default_factory=dict)
    length: int = 21  # long enough to cross the model's windows and blocks
    tolerance: float = EXACT  # say why beside a wider one
    half_tolerance: float = MODEL_BFLOAT16  # likewise
    unused: tuple[str, ...] = ()  # parts of the names of parameters that get no gradient; say why beside it
    every_route: dict = field(default_factory=dict)  # changes with which a router chooses all of its routes
    lacks: dict = field(default_factory=dict)  # "cache", "padding", "hybrid", "graph" or "compile" -> why
    whole_contract: bool = False  # whether a variant runs all tests of the contract
    half_changes: dict = field(default_factory=dict)  # without which bfloat16 cannot keep `half_tolerance`; say why

    @property
    def name(self):
        return f"{self.model_type}-{self.variant}" if self.variant else self.model_type

    def config(self, **changes):
        saved = json.loads((HERE / "goldens" / f"{self.model_type}.json").read_text())["config"]
        for key in ("model_type", "architectures", "transformers_version"):
            saved.pop(key, None)
        own = {"vocab_size": VOCABULARY, "eos_token_id": None, "pad_token_id": None, "initializer_range": 0.1}
        return getattr(fla.models, f"{MODEL_TYPES[self.model_type][1]}Config")(**saved | own | self.changes | changes)

    def model(self, **changes):
        """No parameter is zero and decays are slow, so that a lost or doubled token shows."""
        model = getattr(fla.models, f"{MODEL_TYPES[self.model_type][1]}ForCausalLM")(self.config(**changes)).eval()
        model.generation_config.pad_token_id = 0
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if "A_log" in name or name.endswith(("A1_log", "A2_log")):
                    parameter.uniform_(-3, -1)
                else:
                    parameter.add_(torch.randn_like(parameter), alpha=0.3 if "conv" in name else 0.05)
        return model

    def tokens(self, rows, device="cpu"):
        return torch.randint(3, VOCABULARY, (rows, self.length), device=device)


def table():
    return [
        case for file in sorted(HERE.glob("cases_*.py")) for case in import_module(f"tests.models.{file.stem}").CASES
    ]
