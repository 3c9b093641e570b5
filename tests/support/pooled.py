"""Decode steps on a state pool, without `generate` or the engine around them."""

from unittest import mock

import torch

from fla.state.batch import Batch
from fla.state.pool import StateLayout, StatePool
from fla.state.slots import SlotBatch, SlotStates
from fla.state.store import StateStore
from fla.utils import hardware
from fla.utils.tree import tensors_in

PAGE = 32


def without_kernels():
    return mock.patch.object(hardware, "KERNEL_DEVICES", set())


class PooledDecoder:
    """`rows` empty sequences of at most `length` tokens, in slots and pages that are out of order."""

    @torch.no_grad()
    def __init__(self, model, rows, length, drafts=0, state_dtype=None):
        self.model, device = model, model.device
        store, cu_seqlens = StateStore(), torch.tensor([0, 0, 2], device=device)
        with without_kernels():  # only the shapes are wanted
            model.get_decoder().run_tokens(cu_seqlens.new_zeros(1, 2), Batch(1, 2, cu_seqlens, documents=True), store)
        layout = StateLayout(store.layers, lambda layer: layer.window and layer.window + drafts, state_dtype)
        columns = -(-length // PAGE)
        self.pool = StatePool(layout, rows + 1, rows * columns, PAGE)
        for slot in range(rows + 1):
            self.pool.fill(slot, layout.slot)
        for pages in tensors_in(self.pool.pages):
            pages.zero_()
        slots = torch.arange(rows, 0, -1, device=device)
        pages = torch.arange(rows * columns, 0, -1, device=device).int().view(rows, columns)
        self.seen = torch.zeros_like(slots)
        self.where = SlotBatch(Batch(rows, 1), self.seen, length, slots, slots, pages)

    @torch.no_grad()
    def step(self, ids, accepted=None):
        """The logits [N, T, vocabulary] for `ids` [N, T]."""
        states = SlotStates(self.pool, self.where._replace(batch=Batch(*ids.shape)))
        hidden = self.model.get_decoder().run_tokens(ids, states.batch, states)
        states.finish(accepted)
        self.seen += ids.shape[1] if accepted is None else accepted
        return self.model.lm_head(hidden)

    def states(self):
        """Every tensor that the steps write."""
        return tensors_in((self.pool.states, self.pool.pages))

    def steps(self, ids):
        return torch.cat([self.step(column) for column in ids.split(1, 1)], 1)
