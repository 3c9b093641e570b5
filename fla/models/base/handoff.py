"""The values that travel between blocks beside the hidden states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

# In the flat form, the names of the lists' entries. No parameter of a mixer can have them.
_SOURCE, _ROUTER, _EXPERTS = "<source>", "<router>", "<experts>"


@dataclass
class Handoff:
    """Per-token tensors that blocks give to later blocks, or to the model's output.

    Attributes:
        mixer_inputs: Given to each mixer that names them, such as RWKV-7's `v_first`.
        sources: With attention residuals, the embeddings and the sum of each finished group of sublayers.
        router_logits: One for each mixer that routes tokens.
        expert_logits: One for each mixture of experts.
    """

    mixer_inputs: dict[str, Tensor] = field(default_factory=dict)
    sources: list[Tensor] = field(default_factory=list)
    router_logits: list[Tensor] = field(default_factory=list)
    expert_logits: list[Tensor] = field(default_factory=list)

    def flatten(self) -> tuple[tuple[str, ...], tuple[Tensor, ...]]:
        """Returns names and values, since gradient checkpointing tracks only tensors that are passed by position."""
        names, values = list(self.mixer_inputs), list(self.mixer_inputs.values())
        if self.sources or self.router_logits or self.expert_logits:
            for name, tensors in self._lists().items():
                names += [name] * len(tensors)
                values += tensors
        return tuple(names), tuple(values)

    def add_flattened(self, names: Sequence[str], values: Sequence[Tensor]) -> None:
        """Adds the result of another record's `flatten`."""
        lists = self._lists() if names else {}
        for name, value in zip(names, values, strict=True):
            if name in lists:
                lists[name].append(value)
            else:
                self.mixer_inputs[name] = value

    def map(self, function: Callable[[Tensor], Tensor]) -> "Handoff":
        names, values = self.flatten()
        mapped = Handoff()
        mapped.add_flattened(names, [function(value) for value in values])
        return mapped

    def _lists(self) -> dict[str, list[Tensor]]:
        return {_SOURCE: self.sources, _ROUTER: self.router_logits, _EXPERTS: self.expert_logits}
