"""What `deterministic=True` fixes, so that a request's bits depend on nothing but the request.

Kernels, cuBLAS's too, choose their tiles and the order of their sums by shape. So on a GPU every decode call has one
shape, and every prefill another. PyTorch's own paths also depend on a token's place, so there each request runs alone.
Either way a prompt is cut only at multiples of the recurrences' chunk, and a reply is never read as a prompt.
"""

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fla.layers.attn import Attention
from fla.layers.base.mixer import Mixer
from fla.layers.gated_deltanet import GatedDeltaNet
from fla.layers.kda import KimiDeltaAttention
from fla.layers.mamba2 import Mamba2
from fla.models.base.causal_lm import CausalLM
from fla.modules.moe import MoE
from fla.serving.request import Span
from fla.utils.hardware import uses_kernels

_MIXERS = (GatedDeltaNet, KimiDeltaAttention, Mamba2, Attention)
_CHUNK = 64
_DECODE_ROWS = 64  # with more, the projections leave the fused decode kernels
_PROMPTS, _PREFILL_TOKENS = 16, 4096  # too few tokens a prompt for the recurrences to divide one among programs


class FixedShapes(NamedTuple):
    """The rows of each decode call, and the prompts and tokens of each prefill."""

    rows: int
    prompts: int
    tokens: int


class Determinism(NamedTuple):
    """Steps end inside a prompt only at multiples of `grain`. Without `shapes`, each request runs alone."""

    grain: int
    shapes: FixedShapes | None

    @classmethod
    def plan(cls, model: CausalLM, running: int, prefill_chunk: int, page_size: int) -> "Determinism":
        grain = math.lcm(_CHUNK, page_size)
        if prefill_chunk < grain:
            raise ValueError(f"`deterministic=True` needs a `prefill_chunk` of at least {grain}, got {prefill_chunk}")
        shapes = FixedShapes(min(running, _DECODE_ROWS), _PROMPTS, min(prefill_chunk, _PREFILL_TOKENS))
        return cls(grain, shapes if uses_kernels(torch.empty(0, dtype=model.dtype, device=model.device)) else None)

    def step_tokens(self, prefill_chunk: int) -> int:
        """The prompt tokens of a step. Each call may leave up to a chunk unused, which must not add a whole call."""
        if self.shapes is None:
            return prefill_chunk
        calls = math.ceil(prefill_chunk / self.shapes.tokens)
        return max(min(prefill_chunk, calls * self.shapes.tokens - (calls - 1) * _CHUNK), self.grain)

    def calls(self, spans: list[Span], is_decode: bool) -> list[list[Span]]:
        """Divides a step's decode spans, or its prefill spans, into calls of the model."""
        rows, prompts, tokens = self.shapes or (1, 1, _CHUNK)
        most_spans, most_tokens = (rows, rows) if is_decode else (prompts, tokens)
        # An adapter's hooks take all rows of a call off the fused kernels.
        kinds = ([span for span in spans if bool(span.request.adapter) == adapted] for adapted in (False, True))
        return [call for kind in kinds for call in _pack(kind, most_spans, most_tokens)]


def _pack(spans: list[Span], most_spans: int, most_tokens: int) -> Iterator[list[Span]]:
    """Fills one call after another. A span that does not fit is cut at a multiple of the recurrences' chunk."""
    pending = deque(spans)
    while pending:
        call, room = list[Span](), most_tokens
        while pending and len(call) < most_spans:
            span = pending[0]
            if span.end - span.start <= room:
                call.append(pending.popleft())
                room -= span.end - span.start
                continue
            if (cut := span.start + room - room % _CHUNK) > span.start:
                call.append(span._replace(end=cut, samples=False))
                pending[0] = span._replace(start=cut, source=span.target)
            break
        yield call


def check_is_covered(model: CausalLM) -> None:
    """Raises unless all of the model's layers are known to be batch-invariant."""
    for name, module in model.named_modules():
        if isinstance(module, MoE) or (isinstance(module, Mixer) and type(module) not in _MIXERS):
            fault = f"a {type(module).__name__}"
        elif isinstance(module, Attention) and module.window_size is not None:
            fault = "attention with a sliding window"
        else:
            continue
        raise NotImplementedError(
            "`deterministic=True` covers the gated delta rule, KDA, Mamba-2 and full attention, with dense MLPs, "
            f"but `{name}` is {fault}"
        )
