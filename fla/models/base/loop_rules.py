"""Reads transformers' logits processors and stopping criteria into `LoopRules`, if a graph can do all that they do."""

import math
from typing import Any

import transformers
from transformers import GenerationConfig

from fla.runtime.loop_state import LoopRules

# In the order in which `LoopState` applies them.
_RULES = (
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
)
_WARPERS = (
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
)
_CRITERIA = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria)


def read_rules(config: Any, processors: list[Any], criteria: list[Any], vocabulary: int) -> LoopRules | None:
    """Returns None if any of them has to run in Python."""
    by_type = _each_once_in_order(processors, _RULES + _WARPERS if config.do_sample else _RULES)
    ends = _each_once_in_order(criteria, _CRITERIA)
    if by_type is None or ends is None or transformers.MaxLengthCriteria not in ends:
        return None
    if any(_keeps_more(processor) for processor in processors):
        return None
    stop_ids = _ids(ends.get(transformers.EosTokenCriteria), vocabulary)
    penalty, at_least, at_least_new = (by_type.get(kind) for kind in _RULES)
    if any(rule is not None and _ids(rule, vocabulary) != stop_ids for rule in (at_least, at_least_new)):
        return None
    min_length = 0 if at_least_new is None else at_least_new.prompt_length_to_skip + at_least_new.min_new_tokens
    temperature, top_k, top_p, min_p = (by_type.get(kind) for kind in _WARPERS)
    penalty_start = getattr(penalty, "prompt_ignore_length", None)
    return LoopRules(
        vocabulary,
        max_length=ends[transformers.MaxLengthCriteria].max_length,
        min_length=max(min_length, 0 if at_least is None else at_least.min_length),
        stop_ids=stop_ids,
        pad_id=_pad_id(config) if stop_ids else 0,
        temperature=float(bool(config.do_sample)) if temperature is None else temperature.temperature,
        top_k=0 if top_k is None else top_k.top_k,
        top_p=1.0 if top_p is None else top_p.top_p,
        min_p=0.0 if min_p is None else min_p.min_p,
        penalty=1.0 if penalty is None else penalty.penalty,
        penalty_start=0 if penalty_start is None else penalty_start,
        keeps_logits=bool(config.return_dict_in_generate and (config.output_logits or config.output_scores)),
    )


def _each_once_in_order(items: list[Any], kinds: tuple[type, ...]) -> dict[type, Any] | None:
    found = [type(item) for item in items]
    return dict(zip(found, items, strict=True)) if found == [kind for kind in kinds if kind in found] else None


def _keeps_more(warper: Any) -> bool:
    """Whether a warper leaves something of the tokens that it drops."""
    return getattr(warper, "filter_value", -math.inf) != -math.inf or getattr(warper, "min_tokens_to_keep", 1) != 1


def _ids(owner: Any, vocabulary: int) -> tuple[int, ...]:
    ids = [] if owner is None else owner.eos_token_id.flatten().tolist()
    return tuple(sorted({token for token in ids if 0 <= token < vocabulary}))


def _pad_id(config: GenerationConfig) -> int:
    pad = getattr(config, "_pad_token_tensor", None)
    return 0 if pad is None else int(pad)
