"""The description of one architecture, and the view of transformers' config from which it is made."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transformers import PretrainedConfig

from fla.models.base.causal_lm import CausalLM

Fields = dict[str, Any]


class Joined(NamedTuple):
    """One weight of transformers that holds several of ours along its first axis."""

    names: tuple[str, ...]  # our modules, beside theirs
    blocks: int = 1  # the axis has this many blocks, and each has a share of every part


@dataclass(frozen=True)
class Conversion:
    """How one config of transformers maps to a model of ours. It serves both directions.

    Attributes:
        target: Our class.
        fields: Its config's fields, beside those that both libraries name alike.
        renames: Regular expressions for whole words of transformers' keys, and our words. Applied in order.
        joined: The modules to split, by the end of their path after renaming.
        cut_in_files: For a module of transformers, the modules under which files hold consecutive pieces of its weight.
        constants: Integer tensors of transformers that follow from its config, and that our config holds, by key.
        table_shards: The number of pieces, `shard_0` and so on, into which files cut the rows of a large table.
    """

    target: type[CausalLM]
    fields: Fields
    renames: Mapping[str, str] = field(default_factory=dict)
    joined: Mapping[str, Joined] = field(default_factory=dict)
    cut_in_files: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    constants: Mapping[str, list[int]] = field(default_factory=dict)
    table_shards: int = 1


class SourceOptions:
    """Reads a config of transformers, and notes what was read, so that no other option is dropped in silence."""

    def __init__(self, config: PretrainedConfig) -> None:
        self.config = config
        self.understood: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self.accept(name)
        return getattr(self.config, name)

    def accept(self, *names: str) -> None:
        """Marks options that change no result, or only through other options that the config derives from them."""
        self.understood.update(names, (self.config.attribute_map.get(name, name) for name in names))

    def require_silu(self, name: str) -> None:
        if getattr(self, name, "silu") not in ("silu", "swish"):
            raise self.refusal(name)

    def layers_by_kind(self, name: str, *kinds: str) -> list[list[int]]:
        """Returns the layers of each of `kinds` in the list `name`. A kind's other spellings follow it after a `|`."""
        listed = getattr(self, name)
        if listed is None:
            raise self.refusal(name)
        if unknown := set(listed) - {spelling for kind in kinds for spelling in kind.split("|")}:
            raise ValueError(f"cannot convert a model whose `{name}` include {sorted(unknown)}")
        return [[index for index, found in enumerate(listed) if found in kind.split("|")] for kind in kinds]

    def refuse_the_rest(self) -> None:
        """Raises for an option of the config's class that has not been read and is not at its default."""
        given, common = self.config.to_dict(), PretrainedConfig().to_dict()
        for name, default in type(self.config)().to_dict().items():
            if name not in common and name not in self.understood and given.get(name, default) != default:
                raise self.refusal(name)

    def refusal(self, name: str) -> ValueError:
        return ValueError(f"cannot convert a {self.config.model_type} with `{name}={getattr(self.config, name)!r}`")
