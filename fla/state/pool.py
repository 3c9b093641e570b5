"""The memory for all states, allocated once. Its layout and its empty values come from a run of the model."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fla.serving.pages import Capacity
from fla.state.layer_cache import FLALayer
from fla.utils.tree import map_tensors, tensors_in

RINGS = "attn_state"
_DEFAULT_SNAPSHOTS, _DEFAULT_TOKENS, _DEFAULT_HOST_BYTES = 256, 2**20, 2**32


class Layout:
    """From a cache whose first sequence is empty."""

    def __init__(self, layers: list[FLALayer]) -> None:
        self.attends = any(layer.steps for layer in layers)
        self.empty = [{**map_tensors(lambda x: x[0], layer.state), RINGS: None} for layer in layers]
        self.paged: list[tuple[Tensor, ...]] = [()] * len(layers)  # one step of each unbounded history
        for index, layer in enumerate(layers):
            steps = tuple(x[0, 0] for x in layer.state["attn_state"] or ())
            if layer.window is None:
                self.paged[index] = steps
            else:
                self.empty[index][RINGS] = tuple(x.new_zeros(layer.window, *x.shape) for x in steps)

    def capacity(
        self, device: torch.device, running: int, page_size: int, memory: int | None, prefix: int | None
    ) -> Capacity:
        row = 8 + sum(x.nbytes for x in tensors_in(self.empty))
        page = page_size * sum(x.nbytes for x in tensors_in(self.paged))
        least, most_pages = Capacity(running, row, 0, 0, 1, page_size, page).bytes, memory
        if memory is None:
            most_pages = max(_DEFAULT_TOKENS // page_size, running)
            memory = least + (prefix or 0)
            on_gpu = device.type == "cuda"
            memory += max(torch.cuda.mem_get_info(device)[0] - memory, 0) // 2 if on_gpu else _DEFAULT_HOST_BYTES
        if memory < least + (prefix or 0):
            raise ValueError(
                f"`memory_bytes` is {memory}, but `max_running={running}` needs at least {least}, "
                f"and `prefix_cache_bytes` another {prefix or 0}"
            )
        budget = (memory - least) // 4 if prefix is None else prefix
        snapshots = budget // (row + page)
        snapshots = min(snapshots, _DEFAULT_SNAPSHOTS) if prefix is None else snapshots
        pages = min(1 + (memory - least - snapshots * row) // page, most_pages or 0) if page else 0
        return Capacity(running, row, snapshots, budget, pages, page_size, page)


class Pools:
    """Like states of all layers share one stack [layers, rows, ...], so few kernels copy a whole sequence."""

    def __init__(self, layout: Layout, capacity: Capacity, device: torch.device) -> None:
        self.layout, self.capacity, rows = layout, capacity, capacity.snapshot_rows.stop
        empty, groups = tensors_in(layout.empty), defaultdict(list)
        for index, x in enumerate(empty):
            groups[x.shape, x.dtype].append(index)
        self.groups = list(groups.values())
        self.stacks = [empty[group[0]].new_empty(len(group), rows, *empty[group[0]].shape) for group in self.groups]
        for stack, group in zip(self.stacks, self.groups, strict=True):
            stack[:, : capacity.snapshot_rows.start] = torch.stack([empty[index] for index in group])[:, None]
        self.tokens = torch.zeros(rows, dtype=torch.long, device=device)  # each row's next input
        # Step s of page p is cell p * page_size + s. The last cell stays zero, and is read in place of absent steps.
        self.cells = (capacity.pages + 1) * capacity.page_size + 1
        self.pages = map_tensors(lambda x: x.new_empty(self.cells, *x.shape), layout.paged)
        for store in tensors_in(self.pages):
            store[-1] = 0

    def first(self, rows: int) -> list[dict[str, Any]]:
        """Each layer's states, as views."""
        return self._by_layer(stack[:, :rows] for stack in self.stacks)

    def gather(self, rows: Tensor) -> list[dict[str, Any]]:
        return self._by_layer(stack[:, rows].contiguous() for stack in self.stacks)

    def scatter(self, rows: Tensor, states: list[dict[str, Any]]) -> None:
        tensors = tensors_in(states)
        for stack, group in zip(self.stacks, self.groups, strict=True):
            stack[:, rows] = torch.stack([tensors[index] for index in group]).to(stack.dtype)

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        for source, target in pairs:
            for stack in (*self.stacks, self.tokens[None]):
                stack[:, target] = stack[:, source]

    def rewind(self, start: int, end: int) -> None:
        """Rows that only pad a batch are stepped too, so a count in their state would grow without bound."""
        for stack in self.stacks:
            if start < end and not stack.is_floating_point():
                stack[:, start:end] = stack[:, self.capacity.empty_row, None].clone()

    def _by_layer(self, stacks: Iterable[Tensor]) -> list[dict[str, Any]]:
        found = {
            i: x for group, stack in zip(self.groups, stacks, strict=True) for i, x in zip(group, stack, strict=True)
        }
        ordered = (found[index] for index in range(len(found)))
        return map_tensors(lambda _: next(ordered), self.layout.empty)
