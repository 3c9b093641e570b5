"""The engine's settings for speculative decoding."""

from dataclasses import dataclass
from typing import Any, Literal

from fla.models.base.causal_lm import CausalLM
from fla.models.base.decode_graph import MODEL_CLASSES
from fla.models.base.drafting import DEFAULT_DRAFTS, draft_model_drafter, mtp_drafter
from fla.models.base.mtp_head import build_mtp_head
from fla.runtime.drafters import MOST_DRAFTS, Drafter, LookupDrafter
from fla.runtime.model_guard import fingerprint
from fla.serving.model_checks import check_model
from fla.serving.request import Request
from fla.utils.checks import check_counts

__all__ = ["Speculation"]

_LOOKUP_TOKENS, _LOOKUP_NGRAM = 8192, 3  # how far back a lookup reaches, and the longest match that it looks for


@dataclass(frozen=True)
class Speculation:
    """How an `Engine` drafts tokens, which one step of the model then verifies. It changes no request's tokens.

    Attributes:
        drafter: "lookup" copies from the request's own text. "mtp" runs the checkpoint's multi-token-prediction head.
            A smaller model needs the same vocabulary and device.
        tokens: The drafts for each request and step, at most 7.
        max_requests: With more requests decoding, steps verify nothing, as the GPU is busy enough.
    """

    drafter: Literal["lookup", "mtp"] | CausalLM = "lookup"
    tokens: int = DEFAULT_DRAFTS
    max_requests: int = 32

    def __post_init__(self) -> None:
        check_counts(tokens=self.tokens, max_requests=self.max_requests)
        if self.tokens > MOST_DRAFTS:
            raise ValueError(f"`tokens` must be at most {MOST_DRAFTS}, got {self.tokens}")
        if not isinstance(self.drafter, CausalLM) and self.drafter not in ("lookup", "mtp"):
            given = repr(self.drafter) if isinstance(self.drafter, str) else type(self.drafter).__name__
            raise TypeError(f"`drafter` must be 'lookup', 'mtp' or a `fla` language model, got {given}")


class Speculator:
    """An engine's drafter, and the choice of the steps that use it.

    Attributes:
        module: The draft model or the MTP head, if there is one.
        is_replayable: Whether a graph may hold the drafter.
    """

    def __init__(self, model: CausalLM, settings: Speculation) -> None:
        self.max_requests, source, count = settings.max_requests, settings.drafter, settings.tokens
        self.module: Any = None
        self.drafter: Drafter
        if isinstance(source, CausalLM):
            _check_draft_model(source, model)
            self.module, self.drafter = source, draft_model_drafter(model, source, count)
        elif source == "mtp":
            self.module = build_mtp_head(model)
            self.drafter = mtp_drafter(model, self.module, count)
        else:
            self.drafter = LookupDrafter(count, _LOOKUP_NGRAM, _LOOKUP_TOKENS)
        self.is_replayable = self.module is None or fingerprint(self.module, model.device, MODEL_CLASSES).replayable
        # Nothing watches the drafter, so graphs would read freed memory if its weights were replaced.
        self._weights = None if self.module is None else self.module.state_dict()

    def suits(self, decoding: dict[Request, None]) -> bool:
        """Whether a step of these requests verifies drafts. Rules and hidden states need the host for each token."""
        return len(decoding) <= self.max_requests and not any(request.needs_host for request in decoding)


def _check_draft_model(draft: CausalLM, model: CausalLM) -> None:
    check_model(draft, "drafter")
    ours, theirs = ((part.config.vocab_size, part.device) for part in (model, draft))
    if ours != theirs:
        raise ValueError(f"`drafter` needs the model's vocabulary size and device, {ours}, but has {theirs}")
