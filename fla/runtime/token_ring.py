"""The latest tokens of each sequence, on the device, so that a step can find its own input."""

import torch
from torch import Tensor


class TokenRing:
    """Position p of a sequence lies in column p % size. `slots` [N] choose the rows, and None means all."""

    def __init__(self, rows: int, size: int, device: torch.device) -> None:
        self.tokens, self.size = torch.zeros(rows, size, dtype=torch.long, device=device), size
        self._offsets = torch.arange(size, device=device)

    def recent(self, slots: Tensor | None, newest: Tensor, count: int) -> Tensor:
        """[N, count]: the tokens from the positions `newest` [N] backwards."""
        if self.size == 1 and slots is not None:
            return self.tokens.index_select(0, slots)
        columns = (newest[:, None] - self._offsets[:count]) % self.size
        return self.tokens.gather(1, columns) if slots is None else self.tokens[slots[:, None], columns]

    def write(self, slots: Tensor | None, before: Tensor, tokens: Tensor) -> None:
        """Puts `tokens` [N, T] after the positions `before` [N]."""
        if self.size == 1 and slots is not None:
            self.tokens.index_copy_(0, slots, tokens)
            return
        columns = (before[:, None] + self._offsets[1 : tokens.shape[1] + 1]) % self.size
        if slots is None:
            self.tokens.scatter_(1, columns, tokens)
        else:
            self.tokens[slots[:, None], columns] = tokens

    def fill(self, slots: int | slice, tokens: Tensor, end: int) -> None:
        """Sets the rows to `tokens` [..., at most size], the last before position `end`, and forgets all others."""
        padded = torch.nn.functional.pad(tokens, (self.size - tokens.shape[-1], 0))
        self.tokens[slots] = padded.roll(end % self.size, -1)
