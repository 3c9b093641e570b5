"""`generate` with the whole loop on the device: the prompt, and then `fla.runtime.token_loop`."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from fla.models.base.cache import CACHE_KEY
from fla.models.base.decode_graph import MODEL_CLASSES, NO_DRAFTS, DecodeGraphs, Drafting, ReadPrompt
from fla.models.base.drafting import DEFAULT_DRAFTS, draft_model_drafter, length_limits, mtp_drafter
from fla.models.base.generation import FLAGenerationMixin, LoopCall
from fla.models.base.loop_rules import read_rules
from fla.models.base.wrappers import count_virtual_tokens
from fla.runtime.cuda_graph import has_graphs
from fla.runtime.drafters import MOST_DRAFTS, Drafter, LookupDrafter
from fla.runtime.model_guard import fingerprint
from fla.runtime.token_loop import LoopModel, NoPool, TokenLoop
from fla.state.batch import Batch
from fla.state.store import StateStore
from fla.utils.modules import is_unmodified

_PLAIN_KEYWORDS = {"attention_mask", "inputs_embeds", "use_cache", "logits_to_keep", "cache_position", CACHE_KEY}
_OTHER_SPECULATION = ("assistant_early_exit", "assistant_ensemble_weight", "speculation_type")
_LOOKUP_TOKENS, _LONGEST_NGRAM = 32768, 16  # how far back a lookup reaches, and the longest match that it looks for
_TRANSFORMERS_DRAFTS = 20  # its default, which it cuts short by the assistant's confidence


class NotOnDevice(Exception):
    """Says what keeps a call from this loop. Nothing has changed yet."""


def generate_on_device(model: Any, graphs: DecodeGraphs, call: LoopCall) -> Any:
    """Returns what transformers' loop would, or None if that has to run. It cannot run an MTP head."""
    uses_mtp = call.speculates and getattr(call.config, "use_mtp", False) and not call.config.prompt_lookup_num_tokens
    try:
        with call.cache.transaction():
            return _generate(model, graphs, call, uses_mtp)
    except NotOnDevice as obstacle:
        if uses_mtp:
            raise NotImplementedError(f"`use_mtp` cannot be combined with {obstacle}") from None
        return None


def _generate(model: Any, graphs: DecodeGraphs, call: LoopCall, uses_mtp: bool) -> Any:
    config, cache, input_ids = call.config, call.cache, call.input_ids
    streamer: Any = call.options.get("streamer")
    uses_graphs = call.may_use_graphs and has_graphs(input_ids.device)
    if not (uses_graphs or uses_mtp):
        raise NotOnDevice
    _check_call(model, call)
    processors = call.options["logits_processor"]
    rules = read_rules(config, processors, call.options["stopping_criteria"], model.config.vocab_size)
    if rules is None or rules.max_length <= input_ids.shape[1]:
        raise NotOnDevice("logits processors or stopping criteria that have to run in Python")
    facts = fingerprint(model, input_ids.device, MODEL_CLASSES, is_called=True)
    if not (facts.replayable or uses_mtp):
        raise NotOnDevice
    drafting = _choose_drafter(model, graphs, call, uses_mtp) if call.speculates else NO_DRAFTS
    drafter, module, drafter_facts = drafting
    if drafter_facts is not None and not (drafter_facts.replayable or uses_mtp):
        raise NotOnDevice
    if drafter and any(limit <= rules.max_length + drafter.count for limit in length_limits(model, module).values()):
        raise NotOnDevice("a `max_length` that leaves no room for drafts in the model's longest sequence")
    uses_graphs, prompt = uses_graphs and facts.replayable, None
    if uses_graphs and call.keywords.get("inputs_embeds") is None and input_ids.shape[1] <= (call.chunk or math.inf):
        prompt = graphs.read_prompt(model, facts, cache, input_ids, call.keywords["attention_mask"], drafting)
    if prompt is None:
        prompt = _read_prompt(model, call) if drafter is None else _read_with(drafter, model, call)
    logits, drafter_layers = prompt
    if logits.shape[2] != rules.vocabulary:
        raise NotOnDevice("a head that differs from the config's `vocab_size`")

    def stream(tokens: Tensor) -> None:
        streamer.put(tokens if call.speculates else tokens[:, 0])

    # A step past the end would spoil a cache that the caller gets, and a streamer could read one that was passed in.
    may_stop = bool(rules.stop_ids) and rules.min_length < rules.max_length
    must_end_exactly = may_stop and (config.return_dict_in_generate or call.cache_is_given)
    runs_ahead = not ((must_end_exactly and drafter is None) or (call.cache_is_given and streamer is not None))
    pauses_drafts = isinstance(drafter, LookupDrafter) and not must_end_exactly
    decoder = model.get_decoder().run_tokens
    parts = LoopModel(decoder, model.lm_head, graphs.steps, facts, uses_graphs, drafter, drafter_facts)
    on_tokens = None if streamer is None else stream
    loop = TokenLoop(parts, rules, cache, input_ids, drafter_layers, on_tokens, runs_ahead, pauses_drafts)
    try:
        loop.run(logits)
    except NoPool:
        raise NotOnDevice("a cache whose layers have read different tokens") from None
    at_most = call.options["stopping_criteria"][0]  # `read_rules` has found the length limit there
    at_most(loop.sequences[:, :-1], None)  # it warns past `max_position_embeddings`
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return loop.sequences
    fields: dict[str, Any] = {CACHE_KEY: cache, "logits": tuple(loop.logits) if config.output_logits else None}
    if config.output_scores:
        steps = enumerate(loop.logits, input_ids.shape[1])
        fields["scores"] = tuple(processors(loop.sequences[:, :length], x.clone()) for length, x in steps)
    return GenerateDecoderOnlyOutput(sequences=loop.sequences, **fields)  # type: ignore[arg-type]


def _check_call(model: Any, call: LoopCall) -> None:
    config, cache = call.config, call.cache
    if not (model.runs_bare_steps() and is_unmodified(model)) or count_virtual_tokens(model):
        raise NotOnDevice("hooks on the model, prompt learning, or methods that change its steps")
    if unknown := {name for name, value in call.keywords.items() if value is not None} - _PLAIN_KEYWORDS:
        raise NotOnDevice(f"the keywords {sorted(unknown)}")
    if config.output_hidden_states or config.output_attentions or call.options.get("synced_gpus"):
        raise NotOnDevice("`output_hidden_states`, `output_attentions` or `synced_gpus`")
    if cache.offloading or cache.is_recording or getattr(config, "is_assistant", False):
        raise NotOnDevice("a cache that is offloaded or recorded")
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        raise NotOnDevice("gradients or compilation")
    if call.speculates and (len(call.input_ids) != 1 or any(getattr(config, o, None) for o in _OTHER_SPECULATION)):
        raise NotOnDevice(f"a batch of several sequences, or one of {_OTHER_SPECULATION}")


def _choose_drafter(model: Any, graphs: DecodeGraphs, call: LoopCall, uses_mtp: bool) -> Drafting:
    config, options, device = call.config, call.options, call.input_ids.device
    if (count := config.prompt_lookup_num_tokens) is not None:
        if count < 1 or (ngram := config.max_matching_ngram_size or 2) < 1:
            raise NotOnDevice
        return Drafting(LookupDrafter(min(count, MOST_DRAFTS), min(ngram, _LONGEST_NGRAM), _LOOKUP_TOKENS))
    if uses_mtp:
        head = graphs.mtp_head(model)
        return Drafting(mtp_drafter(model, head, _count_drafts(config)), head, fingerprint(head, device, MODEL_CLASSES))
    generator = options.get("candidate_generator")  # older releases make it before the loop
    draft: Any = options.get("assistant_model", getattr(generator, "assistant_model", None))
    has_own_tokens = options.get("assistant_tokenizer", getattr(generator, "assistant_tokenizer", None)) is not None
    is_ours = isinstance(draft, FLAGenerationMixin) and draft.runs_bare_steps()
    if has_own_tokens or not is_ours or draft.config.vocab_size != model.config.vocab_size:
        raise NotOnDevice
    drafter = draft_model_drafter(model, draft, _count_drafts(draft.generation_config))
    return Drafting(drafter, draft, fingerprint(draft, device, MODEL_CLASSES))


def _count_drafts(config: Any) -> int:
    count = config.num_assistant_tokens
    return DEFAULT_DRAFTS if count in (None, _TRANSFORMERS_DRAFTS) else min(max(int(count), 1), MOST_DRAFTS)


def _read_prompt(model: Any, call: LoopCall) -> ReadPrompt:
    if call.chunk is not None:
        model.feed_ahead(call)
    inputs = model.prepare_inputs_for_generation(call.input_ids, **call.keywords)
    return ReadPrompt(model(**inputs, return_dict=True).logits[:, -1:], [])


def _read_with(drafter: Drafter, model: Any, call: LoopCall) -> ReadPrompt:
    """The drafter also reads what the cache has read before, but without the model's hidden states."""
    ids, mask, cache = call.input_ids, call.keywords["attention_mask"], call.cache
    model.prepare_inputs_for_generation(ids, **call.keywords)  # it refuses a history that does not fit the cache
    decoder, store, length, seen = model.get_decoder(), StateStore(), ids.shape[1], cache.get_seq_length()
    last_real = length - 1 - int((mask[0] != 0).flip(0).int().argmax())
    for start, end in pairwise(sorted({seen, length, *range(0, length, call.chunk or length)})):
        piece, hidden = ids[:, start:end], None
        if start >= seen:
            output = decoder(piece, mask[:, :end], past_key_values=cache, use_cache=True, return_dict=True)
            hidden = output.last_hidden_state
            if start <= last_real < end:
                logits = model.lm_head(hidden[:, last_real - start, None])
        batch = Batch.from_mask(piece, mask[:, :end], start)
        drafter.follow(batch.pack(piece), None if hidden is None else batch.pack(hidden), batch, store)
    return ReadPrompt(logits, store.layers[decoder.cache_slots :])
