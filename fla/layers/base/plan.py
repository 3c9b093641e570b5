"""The split of a layer's parameters for tensor parallelism."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

__all__ = ["TensorParallelPlan"]


@dataclass(frozen=True)
class TensorParallelPlan:
    """Says how to split a layer whose heads meet only in its output projection.

    Each rank runs the layer's own code on its share of the heads, and the ranks' outputs are summed. A name is the
    path of a parameter, or of the module that directly owns it, such as `"A_log"` or `"f_proj.1"`. The plan must name
    every parameter. It may also name parts that the layer was built without.

    Args:
        counts: Integer attributes, such as `"num_heads"`, that are divided by the number of ranks.
        by_head: Parts whose first axis runs over the heads. Each rank stores its own slice.
        output: The output projection, which is split along its input channels.
        replicated: Parts that every rank uses whole, such as a norm whose weight all heads share.
        packed: Parts whose first axis joins several by-head tensors, with the width of each. Every rank stores the
            whole part and uses its own slice of each tensor.
    """

    counts: Sequence[str] = ()
    by_head: Sequence[str] = ()
    output: str = "o_proj"
    replicated: Sequence[str] = ()
    packed: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def extended(
        self,
        *,
        counts: Sequence[str] = (),
        by_head: Sequence[str] = (),
        replicated: Sequence[str] = (),
        packed: Mapping[str, Sequence[int]] | None = None,
    ) -> "TensorParallelPlan":
        """Returns this plan with further parts, for a subclass that adds some."""
        return TensorParallelPlan(
            (*self.counts, *counts),
            (*self.by_head, *by_head),
            self.output,
            (*self.replicated, *replicated),
            {**self.packed, **(packed or {})},
        )
