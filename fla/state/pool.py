"""States at fixed addresses, which a CUDA graph can update in place.

A slot holds all fixed-size states of one sequence. A KV cache of bounded size is part of the slot, as a ring in which
position p lies at p % size. An unbounded one lies in pages that the slots share.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fla.state.layer_cache import FLALayer
from fla.utils.tree import map_tensors, tensors_in

RINGS = "attn_state"  # the key of a slot's rings
SPARE_PAGE = 0  # takes the writes of padding

LayerTensors = dict[str, Any]  # one layer's states, under the cache's keys


class StateLayout:
    """The tensors that one sequence needs, read from a cache that a model has filled.

    Args:
        layers: The cache's layers. The states of their first sequence are the initial values of `slot`.
        ring_size: The tokens in a layer's ring, or None to put its KV cache in pages. By default, its window.
        state_dtype: float16 or bfloat16, to store the recurrent states [heads, V, K] in that in place of float32.

    Attributes:
        narrowed: For each tensor of `slot`, whether `state_dtype` applies to it.
    """

    def __init__(
        self,
        layers: list[FLALayer],
        ring_size: Callable[[FLALayer], int | None] = lambda layer: layer.window,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        self.attends = any(layer.steps for layer in layers)
        self.windows = [layer.window for layer in layers]
        self.slot: list[LayerTensors] = []
        self.paged_token: list[tuple[Tensor, ...]] = []  # for each layer, one token's entries in the pages
        for layer in layers:
            token, size = tuple(x[0, 0] for x in layer.state[RINGS] or ()), ring_size(layer)
            rings = None if size is None else tuple(x.new_zeros(()).expand(size, *x.shape) for x in token)
            self.slot.append({**map_tensors(lambda x: x[0], layer.state), RINGS: rings})
            self.paged_token.append(token if size is None else ())
        self.narrowed = [False] * len(tensors_in(self.slot))
        if state_dtype not in (None, torch.float32):
            self._narrow(state_dtype)

    def _narrow(self, dtype: Any) -> None:
        """Smaller states stay as they are: they save little, and some are counters or running maxima."""
        if dtype not in (torch.float16, torch.bfloat16):
            raise ValueError(f"`state_dtype` must be torch.float16, torch.bfloat16 or torch.float32, got {dtype!r}")
        before = tensors_in(self.slot)
        for states in self.slot:
            states["recurrent_state"] = map_tensors(
                lambda x: x.to(dtype) if x.dtype == torch.float32 and x.ndim >= 3 else x, states["recurrent_state"]
            )
        self.narrowed = [x.dtype != old.dtype for x, old in zip(tensors_in(self.slot), before, strict=True)]
        if not any(self.narrowed):
            raise ValueError("`state_dtype` has no effect: this model has no float32 recurrent state [heads, V, K]")

    @property
    def slot_bytes(self) -> int:
        return sum(x.nbytes for x in tensors_in(self.slot))

    @property
    def paged_token_bytes(self) -> int:
        return sum(x.nbytes for x in tensors_in(self.paged_token))


class StatePool:
    """Memory for `slots` sequences and `pages` pages, allocated once and left uninitialised.

    Attributes:
        states: Each layer's states, every tensor [slots, ...].
        pages: Each layer's paged tensors [pages + 2, page_size, width]. Pages 1 to `pages` are for sequences.
        zero_cell: A token's place in the flattened pages that stays zero, and is read in place of absent tokens.
        narrows_states: Whether some states are stored in 16 bits, although they are computed in float32.
    """

    def __init__(self, layout: StateLayout, slots: int, pages: int = 0, page_size: int = 1) -> None:
        self.windows, self.page_size = layout.windows, page_size
        # Like tensors of all layers share one stack [layers, slots, ...], so that few kernels copy a whole slot.
        tensors, groups = tensors_in(layout.slot), defaultdict(list)
        for index, x in enumerate(tensors):
            groups[x.shape, x.dtype, layout.narrowed[index]].append(index)
        self._groups = list(groups.values())
        samples = [(len(group), tensors[group[0]]) for group in self._groups]
        self.stacks = [x.new_empty(count, slots, *x.shape) for count, x in samples]
        self.states = self._unstack(self.stacks, layout.slot)
        self._is_stack_narrowed = [layout.narrowed[group[0]] for group in self._groups]
        self._narrowed = {id(x) for x in compress(tensors_in(self.states), layout.narrowed)}
        self.narrows_states = bool(self._narrowed)
        self.pages = map_tensors(lambda x: x.new_empty(pages + 2, page_size, *x.shape), layout.paged_token)
        self.zero_cell = (pages + 1) * page_size
        for x in tensors_in(self.pages):
            x[-1, 0] = 0

    def is_narrowed(self, state: Tensor) -> bool:
        """Whether this tensor of `states` stands for a float32 one."""
        return id(state) in self._narrowed

    def fill(self, slot: int, states: list[LayerTensors]) -> None:
        """Sets one slot to `states`, such as `StateLayout.slot`."""
        for buffer, x in zip(tensors_in(self.states), tensors_in(states), strict=True):
            buffer[slot] = x

    def gather(self, slots: Tensor) -> list[LayerTensors]:
        """Copies of the states in `slots` [N], in the dtypes that they are computed in."""
        copies = zip((stack[:, slots].contiguous() for stack in self.stacks), self._is_stack_narrowed, strict=True)
        return self._unstack((x.float() if is_narrowed else x for x, is_narrowed in copies), self.states)

    def scatter(self, slots: Tensor, states: list[LayerTensors]) -> None:
        """The inverse of `gather`."""
        tensors = tensors_in(states)
        for stack, group in zip(self.stacks, self._groups, strict=True):
            stack[:, slots] = torch.stack([tensors[index] for index in group]).to(stack.dtype)

    def copy_slot(self, source: int, target: int) -> None:
        for stack in self.stacks:
            stack[:, target] = stack[:, source]

    def copy_page(self, source: int, target: int) -> None:
        for x in tensors_in(self.pages):
            x[target] = x[source]

    def _unstack(self, stacks: Iterable[Tensor], like: list[LayerTensors]) -> list[LayerTensors]:
        found: dict[int, Tensor] = {}
        for group, stack in zip(self._groups, stacks, strict=True):
            found.update(zip(group, stack, strict=True))
        ordered = (found[index] for index in range(len(found)))
        return map_tensors(lambda _: next(ordered), like)
