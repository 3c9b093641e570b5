"""Drafters made of this library's models, for `generate` and the engine."""

from typing import Any

from torch import Tensor, nn

from fla.layers.base.mixer import Mixer
from fla.models.base.decoder import Decoder
from fla.models.base.mtp_head import MTPHead
from fla.runtime.drafters import ModelDrafter
from fla.state.batch import Batch
from fla.state.protocol import StateProvider

DEFAULT_DRAFTS = 4


def length_limits(*models: nn.Module | None) -> dict[str, int]:
    """The most tokens of a sequence, by the name of each class that has a limit. Drafts count against it."""
    modules = [module for model in models if model is not None for module in model.modules()]
    limited = [(type(m).__name__, m.longest_sequence) for m in modules if isinstance(m, Mixer | Decoder)]
    return dict(sorted(((name, limit) for name, limit in limited if limit is not None), reverse=True))


def draft_model_drafter(model: Any, draft: Any, count: int) -> ModelDrafter:
    decoder = draft.get_decoder()

    def forward(tokens: Tensor, hidden: Tensor | None, batch: Batch, states: StateProvider) -> Tensor:
        return decoder.run_tokens(tokens, batch, states)

    return ModelDrafter(count, forward, draft.lm_head, model.get_decoder().cache_slots)


def mtp_drafter(model: Any, head: MTPHead, count: int) -> ModelDrafter:
    decoder = model.get_decoder()

    def forward(tokens: Tensor, hidden: Tensor | None, batch: Batch, states: StateProvider) -> Tensor:
        return head(decoder.embed(tokens), hidden, batch, states)

    return ModelDrafter(count, forward, model.lm_head, decoder.cache_slots)
