"""The split of a layer's parameters for tensor parallelism."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

__all__ = ["TensorParallelPlan"]


@dataclass(frozen=True)
class TensorParallelPlan:
    """Says how to split a layer whose heads meet only in linear layers and norms.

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
        whole_in_packed: For a packed part, the indices of those of its tensors that all heads share.
        summed: Further linear layers that read all heads. They are split as `output` is, and each rank gets the sum.
        norms_over_heads: RMS norms, gated or not, over all heads at once. The ranks share the mean square.
        mixers: For a layer that only combines other mixers, their names. Each is split by its own plan.
    """

    counts: Sequence[str] = ()
    by_head: Sequence[str] = ()
    output: str = "o_proj"
    replicated: Sequence[str] = ()
    packed: Mapping[str, Sequence[int]] = field(default_factory=dict)
    whole_in_packed: Mapping[str, Sequence[int]] = field(default_factory=dict)
    summed: Sequence[str] = ()
    norms_over_heads: Sequence[str] = ()
    mixers: Sequence[str] = ()

    def extended(
        self,
        *,
        counts: Sequence[str] = (),
        by_head: Sequence[str] = (),
        replicated: Sequence[str] = (),
        packed: Mapping[str, Sequence[int]] | None = None,
    ) -> "TensorParallelPlan":
        """Returns this plan with further parts, for a subclass that adds some."""
        return replace(
            self,
            counts=(*self.counts, *counts),
            by_head=(*self.by_head, *by_head),
            replicated=(*self.replicated, *replicated),
            packed={**self.packed, **(packed or {})},
        )
