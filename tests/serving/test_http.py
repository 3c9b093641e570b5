"""The server, through the real `openai` client, against transformers on a tiny Qwen3.5."""

import json
import re

import pytest
import torch

import fla
from fla.serving import Engine
from tests.interop.convert_cases import original
from tests.serving.http_support import chat, fetch, metric, serving, transformers_reply
from tests.serving.support import RECURRENT, SCHEMA, adapted, chat_tokenizer
from tests.support.compare import assert_near

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, on /v1/completions
HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo 🙂"}]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def qwen():
    torch.manual_seed(0)
    return original("qwen3_5_text", vocab_size=260, tie_word_embeddings=False)


@pytest.fixture(scope="module")
def client(qwen):
    with serving(Engine(fla.from_transformers(qwen), chat_tokenizer(), max_running=4, watch_model=False)) as client:
        yield client


def test_chats_get_the_greedy_text_of_transformers(client, qwen):
    reply = chat(client, HELLO, max_completion_tokens=20)
    assert reply.choices[0].message.content == transformers_reply(qwen, chat_tokenizer(), HELLO, 20)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 20)
    turn = [*HELLO, reply.choices[0].message, {"role": "user", "content": [{"type": "text", "text": "More"}]}]
    usage = chat(client, turn, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens >= reply.usage.prompt_tokens > 0
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]


def test_completions_get_the_greedy_text_of_transformers(client, qwen):
    prompts, tokenizer = ["Once upon", "é"], chat_tokenizer()
    wanted = [transformers_reply(qwen, tokenizer, prompt, 16) for prompt in prompts]
    reply = client.completions.create(model="tiny", prompt=prompts, n=2, temperature=0)
    assert [choice.text for choice in reply.choices] == [wanted[0]] * 2 + [wanted[1]] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (11, 64)
    stop = re.findall("[ -~]", wanted[0])[-1]
    stream = client.completions.create(
        model="tiny", prompt=tokenizer.encode(prompts[0]), temperature=0, stream=True, stop=stop, echo=True
    )
    choices = [chunk.choices[0] for chunk in stream]
    assert "".join(choice.text for choice in choices) == prompts[0] + wanted[0].partition(stop)[0]
    assert choices[-1].finish_reason == "stop"


def test_log_probabilities_are_those_of_transformers(client, qwen):
    tokenizer = chat_tokenizer()
    ids = torch.tensor(tokenizer.encode("user: Hi<|end|>assistant: "))
    wanted = qwen(ids[None]).logits[0].log_softmax(1).detach()
    scored = client.completions.create(model="tiny", prompt=ids.tolist(), max_tokens=0, echo=True, logprobs=1)
    found = scored.choices[0].logprobs
    assert "".join(found.tokens) == scored.choices[0].text and found.token_logprobs[0] is None
    assert_near(torch.tensor(found.token_logprobs[1:]), wanted[:-1].gather(1, ids[1:, None])[:, 0], 1e-4)
    assert_near(torch.tensor([max(top.values()) for top in found.top_logprobs[1:]]), wanted[:-1].amax(1), 1e-4)
    (letter,) = tokenizer.encode("x")
    options = {"max_tokens": 1, "logprobs": True, "top_logprobs": 3, "logit_bias": {str(letter): 100}}
    (entry,) = chat(client, [{"role": "user", "content": "Hi"}], **options).choices[0].logprobs.content
    assert (entry.token, entry.bytes) == ("x", [120]) and entry.logprob == pytest.approx(
        wanted[-1, letter].item(), abs=1e-4
    )
    assert_near(torch.tensor([top.logprob for top in entry.top_logprobs]), wanted[-1].topk(3).values, 1e-4)


def test_seeded_samples_follow_the_response_format(client):
    form = {"type": "json_schema", "json_schema": {"name": "record", "schema": SCHEMA, "strict": True}}
    choices = chat(client, HELLO, n=3, temperature=2, seed=-5, response_format=form).choices
    records = [json.loads(choice.message.content) for choice in choices]
    assert all(set(record) == {"ok", "size"} for record in records) and len(set(map(str, records))) > 1
    opening = chat(client, HELLO, max_tokens=2, response_format={"type": "json_object"}).choices[0].message.content
    assert opening in ('{"', "{}")


DEEP = json.loads('{"items":' * 40 + "{}" + "}" * 40)
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
TOOL = {"type": "function", "function": {"name": "weather"}}
REFUSALS = [
    (CHAT, {"model": "other"}, 404, "other"),
    (CHAT, {"audio": {"voice": "alloy"}}, 400, "`audio` is not supported"),
    (CHAT, {"messages": []}, 400, "messages"),
    (CHAT, {"messages": [{"role": "user", "content": [PICTURE]}]}, 400, "messages.0.content.0.type"),
    (CHAT, {"messages": HELLO[::-1]}, 400, "the system message comes first"),
    (CHAT, {"temperature": "1"}, 400, "temperature"),
    (CHAT, {"temperature": float("nan")}, 400, "not valid JSON"),
    (CHAT, {"n": 65}, 400, "limit of 64"),
    (CHAT, {"max_tokens": 128}, 400, "limit of 128 tokens"),
    (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, 400, "max_completion_tokens"),
    (CHAT, {"top_logprobs": 2}, 400, "top_logprobs"),
    (CHAT, {"logit_bias": {"260": 1}}, 400, "logit_bias"),
    (CHAT, {"stream_options": {}}, 400, "stream_options"),
    (CHAT, {"tools": [TOOL]}, 400, "`tools`"),
    (CHAT, {"tool_choice": "required"}, 400, "tool_choice"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, 400, "chat_template` is not supported"),
    (CHAT, {"chat_template_kwargs": {"enable_thinking": True}}, 400, "enable_thinking"),
    (CHAT, {"response_format": {"type": "json_schema"}}, 400, "response_format"),
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": DEEP}}}, 400, "nests 41 deep"),
    (CHAT, {"regex": "(", "stream": True}, 400, "regex"),
    (TEXT, {"prompt": ""}, 400, "empty"),
    (TEXT, {"prompt": [1, 2**70]}, 400, "prompt"),
    (TEXT, {"prompt": "\ud800"}, 400, "not valid JSON"),
    (TEXT, {"suffix": "end"}, 400, "`suffix` is not supported"),
    ("/v1/embeddings", {}, 404, "/v1/embeddings"),
]


def test_bad_requests_get_openais_error_body(client, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    reference = {"type": "json_schema", "json_schema": {"schema": {"$ref": (tmp_path / "schema.json").as_uri()}}}
    for path, change, status, cause in [*REFUSALS, (CHAT, {"response_format": reference}, 400, "json_schema")]:
        good = {"model": "tiny"} | ({"messages": HELLO} if path == CHAT else {"prompt": "a"})
        found, text = fetch(client, path, good | change)
        error = json.loads(text)["error"]
        assert found == status and cause in error["message"], (change, error)
        assert set(error) == {"message", "type", "param", "code"}
    for body in ("{", "[]", "[" * 10**4, b"\xff"):
        assert fetch(client, CHAT, body)[0] == 400
    for path, body in ((CHAT, {}), (TEXT, {}), ("/v1/models", None), ("/metrics", None)):
        assert fetch(client, path, body, key="wröng")[0] == 401
    assert fetch(client, "/health", key="")[0] == 200 and metric(client, "fla_pending") == 0


def test_lm_eval_scores_through_the_endpoint(client, qwen, tmp_path):
    completions = pytest.importorskip("lm_eval.models.openai_completions")
    pytest.importorskip("tenacity")
    from lm_eval.api.instance import Instance

    tokenizer = chat_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    pairs = [("The sky is", " blue"), ("One, two,", " three")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", client.api_key)
        harness = completions.LocalCompletionsAPI(
            f"{client.base_url}completions", "huggingface", model="tiny", tokenizer=str(tmp_path), batch_size=2
        )
        scores = harness.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
        (text,) = harness.generate_until([Instance("generate_until", {}, ("Hi", {"until": [], "max_gen_toks": 6}), 0)])
    assert text == transformers_reply(qwen, tokenizer, "Hi", 6)
    for (context, ending), (score, is_greedy) in zip(pairs, scores, strict=True):
        ids = torch.tensor(tokenizer.encode(context + ending))
        wanted = qwen(ids[None, :-1]).logits[0].log_softmax(1).gather(1, ids[1:, None])[-len(ending) :].sum()
        assert score == pytest.approx(wanted.item(), abs=1e-3) and not is_greedy


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_the_model_field_chooses_an_adapter(tmp_path):
    model, tokenizer = RECURRENT.model(vocab_size=260), chat_tokenizer()
    engine = Engine(model, tokenizer)
    wanted = [transformers_reply(one, tokenizer, "Hi", 8) for one in (model, adapted(model, tmp_path))]
    engine.load_adapter("team/tuned", tmp_path)
    with serving(engine) as client:
        names = [entry.id for entry in client.models.list()]
        replies = [client.completions.create(model=name, prompt="Hi", max_tokens=8, temperature=0) for name in names]
    assert names == ["tiny", "team/tuned"] and [reply.choices[0].text for reply in replies] == wanted
    assert wanted[0] != wanted[1]


def test_a_completion_keeps_the_space_that_sentencepiece_drops():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1, "c": 2}, "c"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    with serving(Engine(RECURRENT.model(), PreTrainedTokenizerFast(tokenizer_object=backend))) as client:
        options = {"model": "tiny", "prompt": "a", "max_tokens": 2}
        texts = [client.completions.create(**options, logit_bias={token: 100}).choices[0].text for token in "12"]
    assert texts == [" b b", "cc"]
