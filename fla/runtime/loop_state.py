"""The part of `generate`'s loop that runs on the device: the rules for logits, the choice, and the next input."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.nn.sampling import Choice, Sampler, choose_tokens
from fla.runtime.decode_runner import Verified
from fla.runtime.device_io import upload, upload_integers
from fla.runtime.drafters import count_accepted, mark_rejected
from fla.runtime.token_ring import TokenRing
from fla.utils.precision import widen


class LoopRules(NamedTuple):
    """How tokens are chosen, and when a sequence ends. Lengths count the columns of `input_ids`.

    Attributes:
        min_length: No stop token is chosen before this.
        pad_id: What a sequence gets after its stop token.
        temperature: 0 is greedy.
        penalty: The repetition penalty, on the tokens from column `penalty_start`, a number or [N], on.
        keeps_logits: Whether each step's logits are wanted.
    """

    vocabulary: int
    max_length: int
    min_length: int = 0
    stop_ids: tuple[int, ...] = ()
    pad_id: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    penalty: float = 1.0
    penalty_start: Tensor | int = 0
    keeps_logits: bool = False


class LoopShape(NamedTuple):
    """All that a graph freezes of a loop. Its other settings lie in tensors.

    Attributes:
        width: The tokens that a step reads for each sequence.
        history: The columns that the device holds, or 0 if it needs only the last token.
    """

    sequences: int
    width: int
    history: int
    vocabulary: int
    stops: int
    has_min_length: bool
    sampler: Sampler
    has_penalty: bool
    keeps_logits: bool

    @classmethod
    def of(cls, rules: LoopRules, sequences: int, width: int, longest: int) -> "LoopShape":
        """The shape for sequences of up to `longest` tokens."""
        sampler = Sampler(rules.temperature > 0, 0 < rules.top_k < rules.vocabulary, rules.top_p < 1)
        has_penalty, stops = rules.penalty != 1, len(rules.stop_ids)
        history = max(1024, 1 << (longest + width).bit_length()) if has_penalty or width > 1 else 0
        holds_back = stops > 0 and rules.min_length > 0
        return cls(
            sequences, width, history, rules.vocabulary, stops, holds_back, sampler, has_penalty, rules.keeps_logits
        )


class LoopState:
    """A loop's tensors, at fixed addresses.

    Attributes:
        last: [N, 1], the newest tokens, in a loop without drafts.
        newest: [N], their column.
        no_inputs: Empty, as a step needs nothing from the host.
        noise: [N * T, V]. For sampling, the caller draws it before each step, so that torch's generator decides.
        logits: [N, T, V], those of the last step, if they are kept.
    """

    def __init__(self, shape: LoopShape, device: torch.device) -> None:
        self.shape, self.device = shape, device
        count, rows = shape.sequences, shape.sequences * shape.width
        self.ring = TokenRing(count, shape.history, device)
        self.last = torch.zeros(count, 1, dtype=torch.long, device=device)
        self.newest = torch.zeros(count, dtype=torch.long, device=device)
        self.noise = self.last.new_empty(rows if shape.sampler.samples else 0, shape.vocabulary, dtype=torch.float32)
        self.logits = self.noise.new_empty(count if shape.keeps_logits else 0, shape.width, shape.vocabulary)
        self.no_inputs = self.last.new_empty(0)
        self._has_stopped = torch.zeros_like(self.last, dtype=torch.bool)
        self._penalty_start = torch.zeros_like(self.newest)
        self._settings = torch.zeros(rows, 5, dtype=torch.float64, device=device)
        self._penalty = self.noise.new_ones(1)
        self._integers = self.newest.new_zeros(2 + shape.width + shape.stops)
        self._final, self._pad_id, self._first_free, self._stop_ids = self._integers.split(
            [1, 1, shape.width, shape.stops]
        )
        self._columns = torch.arange(max(shape.history, shape.width), device=device)

    def load(self, rules: LoopRules, sequences: Tensor, has_stopped: list[bool]) -> None:
        """Continues `sequences` [N, length]."""
        shape, length = self.shape, sequences.shape[1]
        first_free = [rules.min_length - 1 - index for index in range(shape.width)]  # of `newest`, for a stop token
        integers = [rules.max_length - 1, rules.pad_id, *first_free, *rules.stop_ids]
        self._integers.copy_(upload_integers(integers, self.device))
        self.newest.fill_(length - 1)
        self._has_stopped.copy_(upload_integers(list(map(int, has_stopped)), self.device)[:, None])
        if length:
            self.last.copy_(sequences[:, -1:])
        if shape.history:
            self.ring.fill(slice(None), sequences, length)
        if shape.has_penalty:
            self._penalty.fill_(rules.penalty)
            self._penalty_start[:] = rules.penalty_start
        if shape.sampler.samples:
            top_k = min(rules.top_k or shape.vocabulary, shape.vocabulary)
            settings = [rules.temperature, top_k, rules.top_p, rules.min_p, 0]
            self._settings.copy_(upload(torch.tensor(settings, dtype=torch.float64, device="cpu"), self.device))

    def advance(self, logits: Tensor) -> Tensor:
        """Takes the token after `logits` [N, 1, V]. Returns it as [N, 1], or `NOT_FINITE`."""
        shape = self.shape
        tokens, checked = self._choose(logits)
        if shape.stops and shape.sequences > 1:
            checked = self._pad_id.where(self._has_stopped, checked)
            tokens = self._pad_id.where(self._has_stopped, tokens)
            self._has_stopped |= (tokens == self._stop_ids).any(1, keepdim=True)
        if shape.history:
            self.ring.write(None, self.newest, tokens)
        if shape.history or shape.has_min_length:
            self.newest += 1
        self.last.copy_(tokens)
        return checked

    def verify(self, tokens: Tensor, logits: Tensor) -> Verified:
        """Takes the tokens that hold of those after `tokens` [N, T]. Returns [N, T], with `REJECTED` for the rest."""
        if self.shape.has_penalty:
            self.ring.write(None, self.newest, tokens[:, 1:])
        chosen, checked = self._choose(logits)
        stop_ids = self._stop_ids[None] if self.shape.stops else None
        accepted = count_accepted(tokens, checked, self._final - self.newest, stop_ids, after_stop=0)
        self.ring.write(None, self.newest, chosen)
        self.newest += accepted
        return Verified(mark_rejected(checked, accepted), accepted)

    def _choose(self, logits: Tensor) -> Choice:
        """Both tensors are [N, T]. It may overwrite `logits`."""
        shape, (count, width, _) = self.shape, logits.shape
        if shape.keeps_logits:
            self.logits[:, :width] = logits
        if shape.has_penalty:
            logits = self._penalise(logits)
        if shape.has_min_length:
            is_early = self.newest[:, None, None] < self._first_free[:width, None]
            stop_ids = self._stop_ids.expand(count, width, -1)
            logits.scatter_(2, stop_ids, logits.gather(2, stop_ids).masked_fill_(is_early, -torch.inf))
        rows = count * width
        tokens, checked = choose_tokens(logits.flatten(0, 1), shape.sampler, self._settings[:rows], self.noise[:rows])
        tokens = tokens.view(count, width)
        return Choice(tokens, checked.view(count, width) if shape.sampler.samples else tokens)  # `argmax` never fails

    def _penalise(self, logits: Tensor) -> Tensor:
        vocabulary, columns = self.shape.vocabulary, self._columns[: self.shape.history]
        newest = self.newest[:, None, None] + self._columns[: logits.shape[1], None]
        counts = (columns >= self._penalty_start[:, None, None]) & (columns <= newest)
        seen = self.ring.tokens[:, None].clamp_max(vocabulary).where(counts, vocabulary)
        scores = F.pad(widen(logits), (0, 16))  # a column for what does not count; the rows stay aligned
        old = scores.gather(2, seen)
        return scores.scatter_(2, seen, torch.where(old < 0, old * self._penalty, old / self._penalty))[
            ..., :vocabulary
        ]
