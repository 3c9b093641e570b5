"""A reply's text, piece by piece."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream


class TextStream:
    """Gives each token its share of the text. A share holds whole characters, and nothing of a stop string.

    Args:
        backend: A `tokenizers.Tokenizer`.
        stops: Text that may be the start of one of these is held back until that is decided.
    """

    def __init__(self, backend: Any, stops: Sequence[str], skip_special_tokens: bool) -> None:
        self._backend, self._stops, self._skips = backend, stops, skip_special_tokens
        self._decoder = DecodeStream(skip_special_tokens=skip_special_tokens)
        self._undecoded: list[int] = []  # tokens since the last whole character
        self._held = ""
        self.pieces: list[str] = []  # one for each token

    @property
    def has_stopped(self) -> bool:
        return any(stop in self._held for stop in self._stops)

    def whole_text(self) -> str:
        """All pieces, and all that is held back. Part of a character at the end reads as U+FFFD."""
        return "".join(self.pieces) + self._held + self._backend.decode(self._undecoded, self._skips)

    def catch_up(self, token_ids: list[int]) -> None:
        """Reads those of the reply's `token_ids` that it has not yet."""
        for token in token_ids[len(self.pieces) :]:
            text = self._decode(token)
            if self._stops:
                text = self._held + text
                end = min(_possible_start(text, stop) for stop in self._stops)
                text, self._held = text[:end], text[end:]
            self.pieces.append(text)

    def _decode(self, token: int) -> str:
        self._undecoded.append(token)
        try:
            text = self._decoder.step(self._backend, token)
        except Exception:  # with byte fallback, one bad byte voids the characters before it, which are sent already
            text = self._backend.decode(self._undecoded, self._skips)
            self._decoder = DecodeStream(skip_special_tokens=self._skips)
            self._decoder.step(self._backend, token)  # so that the next word keeps its space
        if text:
            self._undecoded = []
        return text or ""


def _possible_start(text: str, stop: str) -> int:
    """The first place where `stop` occurs, or may once more text has come. The end of `text` always may."""
    return next(start for start in range(len(text) + 1) if stop.startswith(text[start : start + len(stop)]))
