"""Every way to call `generate`, against the same call without a cache."""

import copy

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from fla.models.utils import Cache, FLAGenerationMixin
from tests.support.compare import assert_near
from tests.support.tiny_models import OLD_CACHE_KEYWORD, VOCABULARY, left_mask, tiny_model, tokens, uncached
from tests.support.tolerances import EXACT

pytestmark = OLD_CACHE_KEYWORD
SCORED = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
LOOKUP = {"prompt_lookup_num_tokens": 3, "eos_token_id": VOCABULARY}  # older releases need an end token for it


@pytest.fixture(params=["recurrent", "hybrid"])
def model(request):
    return tiny_model(request.param)


def assert_same(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    assert_near(torch.stack(actual.logits), torch.stack(expected.logits), EXACT)


def assert_greedy(model, output, prompt_length):
    """The logits of each step, and so the tokens, are those of one plain pass over the result."""
    logits = uncached(model, output.sequences)[:, prompt_length - 1 : -1]
    assert_near(torch.stack(output.logits, 1), logits, EXACT)
    assert torch.equal(output.sequences[:, prompt_length:], logits.argmax(-1))


def test_greedy(model):
    output = model.generate(tokens(2, 6), max_new_tokens=12, **SCORED)
    assert_greedy(model, output, 6)
    assert isinstance(output.past_key_values, Cache) and output.past_key_values.get_seq_length() == 17


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3},
        {"num_beams": 3, "num_return_sequences": 2, "do_sample": True},
    ],
    ids=["sampling", "several", "beams", "sampled_beams"],
)
def test_cache_on_equals_cache_off(model, options):
    prompt, outputs = tokens(2, 6), []
    for use_cache in (True, False):
        torch.manual_seed(1)
        mask = left_mask([6, 4], 6)
        outputs += [
            model.generate(prompt, attention_mask=mask, max_new_tokens=8, use_cache=use_cache, **SCORED, **options)
        ]
    assert_same(*outputs)
    if "num_beams" in options:
        assert_near(outputs[0].sequences_scores, outputs[1].sequences_scores, EXACT)


@pytest.mark.parametrize("chunk", [None, 4])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_rows_equal_their_own_runs(model, side, chunk):
    prompt, mask = tokens(2, 12), left_mask([5, 12], 12)
    mask = mask if side == "left" else mask.flip(1)
    output = model.generate(prompt, attention_mask=mask, max_new_tokens=10, prefill_chunk_size=chunk, **SCORED)
    for row in range(2):
        alone = torch.cat([prompt[row, mask[row] == 1], output.sequences[row, 12:]])[None]
        assert_near(torch.stack(output.logits, 1)[row], uncached(model, alone)[0, -11:-1], EXACT)


@pytest.mark.parametrize("chunk", [None, 3])
def test_inputs_embeds(model, chunk):
    prompt = tokens(2, 7)
    embeds = model.get_input_embeddings()(prompt)
    output = model.generate(inputs_embeds=embeds, max_new_tokens=6, prefill_chunk_size=chunk, **SCORED)
    output.sequences = torch.cat([prompt, output.sequences], 1)
    assert_greedy(model, output, 7)


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 3}], ids=["whole", "chunked"])
@pytest.mark.parametrize("only_new", [False, True], ids=["history", "new_tokens"])
def test_second_turn(model, only_new, options):
    first = model.generate(tokens(2, 6), max_new_tokens=5, **SCORED)
    history = torch.cat([first.sequences, tokens(2, 7)], 1)
    given = history[:, 10:] if only_new else history
    mask, cache = torch.ones_like(history), first.past_key_values
    second = model.generate(given, attention_mask=mask, past_key_values=cache, max_new_tokens=5, **SCORED, **options)
    second.sequences = torch.cat([history, second.sequences[:, -5:]], 1)
    assert_greedy(model, second, 18)


def test_second_turn_with_padding_in_the_middle(model):
    mask = left_mask([3, 6], 6)
    first = model.generate(tokens(2, 6), attention_mask=mask, max_new_tokens=5, **SCORED)
    history = torch.cat([first.sequences, tokens(2, 7)], 1)
    mask = torch.cat([mask, torch.ones(2, 5, dtype=torch.long), left_mask([7, 2], 7)], 1)
    options = {"attention_mask": mask, "max_new_tokens": 5, **SCORED}
    second = model.generate(history, past_key_values=first.past_key_values, **options)
    assert_same(second, model.generate(history, use_cache=False, **options))


def test_prefill_chunks_have_the_size_asked_for(model):
    sizes = []
    model.model.embeddings.register_forward_hook(lambda _, inputs, output: sizes.append(output.shape[1]))
    output = model.generate(tokens(1, 11), max_new_tokens=2, prefill_chunk_size=4, **SCORED)
    assert sizes == [4, 4, 2, 1, 1]
    assert_greedy(model, output, 11)


def test_guidance_scale(model):
    prompt, negative = tokens(1, 6), tokens(1, 3)
    output = model.generate(prompt, negative_prompt_ids=negative, guidance_scale=2.0, max_new_tokens=6, **SCORED)
    conditional = uncached(model, output.sequences)[:, 5:-1].log_softmax(-1)
    free = uncached(model, torch.cat([negative, output.sequences[:, 6:]], 1))[:, 2:-1].log_softmax(-1)
    assert_near(torch.stack(output.scores, 1), free + 2 * (conditional - free), EXACT)


@pytest.mark.parametrize("empty", [Cache, transformers.DynamicCache])
def test_empty_cache_keeps_the_prompt(model, empty):
    assert_greedy(model, model.generate(tokens(1, 6), past_key_values=empty(), max_new_tokens=4, **SCORED), 6)


def test_legacy_tuples_and_back_then_continue(model):
    first = model.generate(tokens(1, 9), max_new_tokens=4, **SCORED)
    cache = Cache.from_legacy_cache(first.past_key_values.to_legacy_cache())
    assert_greedy(model, model.generate(first.sequences, past_key_values=cache, max_new_tokens=4, **SCORED), 13)


def test_streamer_and_pipeline():
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", padding_side="left")
    model, prompt = tiny_model(), torch.tensor([[5, 6, 7]])
    expected = tokenizer.decode(model.generate(prompt, max_new_tokens=6, use_cache=False)[0]).split()

    streamer = transformers.TextIteratorStreamer(tokenizer)
    model.generate(prompt, max_new_tokens=6, streamer=streamer)
    assert "".join(streamer).split() == expected

    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    options = {"max_new_tokens": 6, "do_sample": False, "batch_size": 2, "return_full_text": False}
    assert pipeline(["w5 w6 w7", "w9 w8 w7 w6 w5"], **options)[0][0]["generated_text"].split() == expected[3:]


@pytest.fixture
def rollbacks(monkeypatch):
    """How many tokens each `crop` dropped."""
    dropped, crop = [], Cache.crop

    def counting(self, length):
        before = self.get_seq_length()
        crop(self, length)
        dropped.append(before - self.get_seq_length())

    monkeypatch.setattr(Cache, "crop", counting)
    return dropped


def test_prompt_lookup_gives_the_greedy_tokens(rollbacks):
    model = tiny_model("hybrid", vocab_size=6)
    prompt = torch.tensor([[1, 2, 3, 4] * 4])
    output = model.generate(prompt, **LOOKUP, max_new_tokens=16, **SCORED)
    assert_greedy(model, output, 16)
    assert max(rollbacks) == 3
    mask, again = torch.ones_like(output.sequences), {"past_key_values": output.past_key_values, "max_new_tokens": 3}
    with pytest.raises(ValueError, match="hides every new token"):
        model.generate(output.sequences, attention_mask=mask * (torch.arange(32) < 31), **again)
    assert_greedy(model, model.generate(output.sequences, attention_mask=mask, **again, **SCORED), 32)


def draft_of(model):
    """A model that agrees with `model` on some tokens."""
    draft = copy.deepcopy(model)
    draft.lm_head.weight.data += 0.05 * torch.randn_like(draft.lm_head.weight)
    draft.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0.0)
    return draft


@pytest.mark.parametrize("prompt_length", [1, 10])
def test_assistant_gives_the_greedy_tokens_and_each_token_runs_once(model, prompt_length, rollbacks):
    draft, fed = draft_of(model), []
    hook = model.model.embeddings.register_forward_hook(lambda _, inputs, output: fed.append(output.shape[1]))
    output = model.generate(tokens(1, prompt_length), assistant_model=draft, max_new_tokens=24, **SCORED)
    hook.remove()
    assert_greedy(model, output, prompt_length)
    assert len(fed) < 20 and {1, 2, 3} & set(rollbacks), "some drafts should be accepted in part"
    assert all(not layer.tape for layer in output.past_key_values.layers)


def test_a_perfect_assistant_is_never_rejected(model):
    draft, fed = copy.deepcopy(model), []
    draft.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    model.model.embeddings.register_forward_hook(lambda _, inputs, output: fed.append(output.shape[1]))
    model.generate(tokens(1, 10), assistant_model=draft, max_new_tokens=16)
    assert sum(fed) == 10 + 15


def test_speculation_on_a_padded_prompt_and_a_filled_cache(model):
    prompt, mask, cache = tokens(1, 12), left_mask([9], 12), Cache()
    with torch.no_grad():
        model(prompt[:, :6], attention_mask=mask[:, :6], past_key_values=cache)
    options = {"attention_mask": mask, "max_new_tokens": 10, **SCORED}
    output = model.generate(prompt, assistant_model=draft_of(model), past_key_values=cache, **options)
    assert_same(output, model.generate(prompt, use_cache=False, **options))


def test_refusals_leave_the_cache_usable(model):
    prompt, cache = tokens(2, 8), Cache()
    with torch.no_grad():
        model(prompt[:, :6], past_key_values=cache)
    foreign = transformers.DynamicCache()
    foreign.update(torch.zeros(2, 1, 6, 4), torch.zeros(2, 1, 6, 4), 0)
    for error, message, ids, options in [
        (ValueError, "at least one new token", prompt[:, :6], {}),
        (ValueError, "at least one new token", prompt[:, 6:], {}),
        (ValueError, "holds 2 sequences, but the input has 1", prompt[:1], {}),
        (ValueError, "holds 2 sequences, but the input has 6", prompt, {"num_beams": 3}),
        (ValueError, "use_cache=False", prompt, {"use_cache": False}),
        (TypeError, "filled DynamicCache", prompt, {"past_key_values": foreign}),
    ]:
        with pytest.raises(error, match=message):
            model.generate(ids, **{"past_key_values": cache, "max_new_tokens": 2, **options})
    assert_greedy(model, model.generate(prompt, past_key_values=cache, max_new_tokens=3, **SCORED), 8)


def test_a_callers_own_loop_may_bring_the_history_or_the_latest_token(model):
    ids, cache = tokens(2, 7), Cache()
    with torch.no_grad():
        for given in (ids[:, :3], ids[:, :5], ids[:, 5:6], ids):
            logits = model(**model.prepare_inputs_for_generation(given, past_key_values=cache)).logits
    assert_near(logits, uncached(model, ids)[:, -1:], EXACT)


def test_position_ids_are_passed_on():
    model, prompt = tiny_model("hybrid"), tokens(1, 6)
    output = model.generate(prompt, position_ids=torch.arange(6)[None], max_new_tokens=4, **SCORED)
    assert_greedy(model, output, 6)
    packed = model.generate(prompt, position_ids=torch.arange(6)[None] % 3, max_new_tokens=4, **SCORED)
    packed.sequences = packed.sequences[:, 3:]  # the last document goes on
    assert_greedy(model, packed, 3)


def test_cache_implementation():
    model, prompt = tiny_model(), tokens(1, 4)
    assert model.generate(
        prompt, max_new_tokens=2, cache_implementation="offloaded", **SCORED
    ).past_key_values.offloading
    with pytest.warns(UserWarning, match="cache_implementation='static'"):
        assert_greedy(model, model.generate(prompt, max_new_tokens=2, cache_implementation="static", **SCORED), 4)


class OutsideMambaLM(transformers.PreTrainedModel, FLAGenerationMixin):
    """A model that uses only the mixin and `Cache.update`. The word in its name once moved the cache elsewhere."""

    config_class = transformers.PretrainedConfig

    def __init__(self):
        super().__init__(transformers.PretrainedConfig(vocab_size=VOCABULARY))
        self.table = torch.nn.Embedding(VOCABULARY, VOCABULARY)

    def forward(self, input_ids, attention_mask=None, past_key_values=None, use_cache=None, gain=1.0, **kwargs):
        total = gain * self.table(input_ids).cumsum(1)
        if past_key_values is not None:
            total = total + (past_key_values[0]["recurrent_state"] if len(past_key_values) else 0)
            past_key_values.update(total[:, -1:], offset=input_ids.shape[1])
        return transformers.modeling_outputs.CausalLMOutputWithPast(None, total.sin(), past_key_values)


def test_outside_model_gets_its_state_and_its_keywords():
    model, prompt = OutsideMambaLM().eval(), tokens(2, 5)
    output = model.generate(prompt, max_new_tokens=6, gain=-3.0, prefill_chunk_size=2, **SCORED)
    assert_near(torch.stack(output.logits, 1), model(output.sequences, gain=-3.0).logits[:, 4:-1], EXACT)
    beams = [model.generate(prompt, max_new_tokens=6, num_beams=3, use_cache=on, **SCORED) for on in (True, False)]
    assert_same(*beams)


def test_outside_model_is_refused_speculation_that_it_cannot_undo():
    model = OutsideMambaLM().eval()
    with pytest.raises((NotImplementedError, RuntimeError, ValueError), match=r"(?i)crop|roll"):
        model.generate(torch.tensor([[3, 4, 5] * 3]), **LOOKUP, max_new_tokens=8)
