"""The order of the kernels. Wall attention comes with `g`, and PaTH with `w` and `beta`.

The backward pass builds the tree again, so a layer keeps only its inputs, its output and `log_sums`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fla.kernels.attention_variants import gates
from fla.kernels.attention_variants.blocks import BLOCK, Blocks
from fla.kernels.attention_variants.carried import attention, path, tree, wall, wall_inference
from fla.kernels.common.launch import ceil_div
from fla.kernels.common.rowwise import dense
from fla.kernels.recurrence.portable.channel_decay import span_tables


class _Tree:
    """The workspaces of one call, filled."""

    def __init__(
        self, x: Blocks, g: Tensor | None, w: Tensor | None, beta: Tensor | None, keeps_inverses: bool
    ) -> None:
        block, is_full = BLOCK.value, g is None
        self.levels = (ceil_div(x.k.shape[1], block) - 1).bit_length()
        self.block_options: dict[str, Any] = {"num_warps": 4 if x.key_tile == 64 else 8, "num_stages": 1}
        self.node_options = {"FULL": is_full} | (self.block_options if is_full else {"num_warps": 1, "num_stages": 1})
        self.edges = x.workspace(2, x.cells, block, x.key_tile, dtype=x.q.dtype)
        self.transitions = x.workspace(2 * x.cells, x.key_tile if is_full else 1, x.key_tile)
        self.scores = x.workspace(x.cells, block, block)
        self.inverses = x.workspace(x.cells, block, block) if is_full and keeps_inverses else None
        self.carried = x.workspace(max(self.levels, 1), x.cells, block, x.key_tile, dtype=x.q.dtype)
        self.spans: tuple[Tensor, ...] = ()
        outputs = (self.edges, self.transitions, self.scores)
        if is_full:
            x.launch(path.path_blocks, x.q, x.k, w, beta, *outputs, self.inverses, **self.block_options)
        else:
            self.spans = span_tables(x.q, block)
            x.launch(wall.wall_blocks, x.q, x.k, g, self.spans[0], *outputs, **self.block_options)
        for level in range(1, self.levels - 1):  # nothing passes a node of the top level
            x.launch(tree.merge_transitions, self.transitions, level, **self.node_options)
        x.launch(
            tree.carry_operands, self.edges, self.transitions, self.carried, self.levels,
            FULL=is_full, **self.block_options,
        )  # fmt: skip


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    w: Tensor | None,
    beta: Tensor | None,
    gate: Tensor | None,
    sink: Tensor | None,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    scale: float,
    window: int | None,
    is_training: bool,
    o: Tensor,
    log_sums: Tensor,
) -> None:
    """In training, the logits must be rounded as the backward pass will round them, which takes the tree."""
    x = Blocks(q, k, v, (cu_queries, cu_keys, lengths), scale, window)
    if g is not None and not is_training:
        return wall_inference.forward(x, g.contiguous(), gate, dense(sink), window is not None, o, log_sums)
    work = _Tree(x, dense(g), dense(w), dense(beta), keeps_inverses=False)
    x.launch(
        attention.carried_forward, work.carried, work.scores, x.v, *gates.summed(x, gate), dense(sink), o, log_sums,
        work.levels, WINDOWED=window is not None, **x.pipelined(x.key_tile, three_to_an_sm=True),
    )  # fmt: skip


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    w: Tensor | None,
    beta: Tensor | None,
    gate: Tensor | None,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    lengths: Tensor | None,
    o: Tensor,
    log_sums: Tensor,
    do: Tensor,
    scale: float,
    window: int | None,
    dv: Tensor,
    deltas: Tensor,
    d_gate: Tensor,
    allocate_rest: Callable[[], tuple[Tensor, ...]],
) -> tuple[Tensor, ...]:
    """Returns `allocate_rest()`, filled: dq, dk, dg or dw, and beta's gradient. It is called once memory is free."""
    x = Blocks(q, k, v, (cu_queries, cu_keys, lengths), scale, window)
    g, w, beta, is_full = dense(g), dense(w), dense(beta), g is None
    work = _Tree(x, g, w, beta, keeps_inverses=True)
    d_edges, d_scores, inverses = work.edges, work.scores, work.inverses  # the first two are overwritten
    passes = torch.empty_like(work.carried) if is_full else x.workspace(len(work.carried), x.cells, x.key_tile)
    d_sums, d_block_sums = gates.gradient_workspaces(x, gate)
    inputs = (work.carried, work.transitions, x.v, *gates.summed(x, gate), log_sums, do.contiguous())
    shared = (*inputs, x.workspace(x.cells, 2, BLOCK.value), d_edges, passes, d_sums, work.levels)
    options: dict[str, Any] = {"WINDOWED": window is not None, "FULL": is_full}
    options |= x.pipelined(x.key_tile + x.value_tile, three_to_an_sm=True)
    x.launch(attention.carried_query_gradients, *shared, o, deltas, **options)
    x.launch(attention.carried_key_gradients, *shared, d_block_sums, d_scores, dv, **options)
    if gate is not None:
        x.launch(gates.gate_gradients, d_sums, d_block_sums, d_gate, num_warps=1)
    d_transitions = torch.empty_like(work.transitions)
    for level in reversed(range(work.levels - 1)):
        x.launch(
            tree.transition_gradients, work.transitions, work.carried, passes, d_transitions, level,
            **work.node_options,
        )  # fmt: skip

    gradients, spans, options = (d_edges, d_transitions, d_scores), work.spans, work.block_options
    del work, inputs, shared, passes
    dq, dk, d_steps, d_beta = allocate_rest()
    if is_full:
        x.launch(path.path_block_gradients, x.q, x.k, w, beta, inverses, *gradients, dq, dk, d_steps, d_beta, **options)
    else:
        x.launch(wall.wall_block_gradients, x.q, x.k, g, *spans, *gradients, dq, dk, d_steps, **options)
    return dq, dk, d_steps, d_beta
