"""Tool calls and reasoning. The model's head is steered, so that it writes a chosen reply."""

import json
from pathlib import Path

import pytest
import torch

from fla.serving import Engine
from tests.serving.http_support import chat, fetch, serving
from tests.serving.support import RECURRENT, chat_tokenizer

QUESTION = [{"role": "user", "content": "Weather?"}]
PARAMETERS = {"type": "object", "properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
JSON_CALL = '<tool_call>\n{"name": "weather", "arguments": {"zip": "75001", "days": 2}}\n</tool_call>'
XML_CALL = (
    "<tool_call>\n<function=weather>\n<parameter=zip>\n75001\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>"
)


class Scripted:
    """An engine whose every reply is `reply`, under one of Qwen's real chat templates, which TRL ships."""

    def __init__(self, template, reply):
        trl, tokenizer = pytest.importorskip("trl"), chat_tokenizer()
        file = Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja"
        if not file.exists() or not hasattr(tokenizer, "get_response_parser"):
            pytest.skip("needs a recent TRL and transformers")
        tokenizer.chat_template = file.read_text()
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "weather", "<parameter="])
        model = RECURRENT.model(vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=4096)
        model.lm_head.register_forward_hook(self.steer)
        self.engine, self.reply = Engine(model, tokenizer, watch_model=False), reply

    def steer(self, module, inputs, logits):
        (request,) = self.engine._requests.values()
        script = self.engine.tokenizer.encode(self.reply + "<|end|>" * 2)
        self.prompt = self.engine.tokenizer.decode(request.tokens[: request.prompt_length].tolist())
        token = script[max(request.computed - request.prompt_length, 0)]
        return torch.zeros_like(logits).index_fill(1, torch.tensor([token]), 9)


@pytest.mark.parametrize(
    ("template", "opening", "call"),
    [("qwen3", "<think>\n", JSON_CALL), ("qwen3_5_think", "", XML_CALL)],
    ids=["json", "xml"],
)
def test_reasoning_and_tool_calls_are_split_from_the_answer(template, opening, call):
    scripted = Scripted(template, f"{opening}Hm é\n</think>\n\nOn it.\n\n{call}\n{call}")
    with serving(scripted.engine) as client:
        (choice,) = chat(client, QUESTION, tools=TOOLS).choices
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == ("Hm é", "On it.", "tool_calls")
        found = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
        assert found == [("weather", {"zip": "75001", "days": 2})] * 2 and '"name": "weather"' in scripted.prompt

        scripted.reply = "Sun"
        turn = [*QUESTION, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sunny"}]
        answer = chat(client, turn, tools=TOOLS, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
        assert answer.choices[0].message.content == "Sun" and call in scripted.prompt and "sunny" in scripted.prompt

        scripted.reply = f"{opening}</think>{call}"
        (cut,) = chat(client, QUESTION, tools=TOOLS, max_tokens=32).choices
        assert cut.finish_reason == "length" and not cut.message.tool_calls and call[:25] in cut.message.content

        assert chat(client, QUESTION, extra_body={"regex": "ab"}).choices[0].message.content == "ab"
        both = {"model": "tiny", "messages": QUESTION, "regex": "a", "chat_template_kwargs": {"enable_thinking": True}}
        assert fetch(client, "/v1/chat/completions", both)[0] == 400


def test_a_malformed_or_unasked_call_is_returned_as_text():
    scripted = Scripted("qwen3", "So <tool_call>{oops</tool_call> end")
    with serving(scripted.engine) as client:
        (choice,) = chat(client, QUESTION, tools=TOOLS).choices
        assert choice.finish_reason == "stop" and choice.message.content == scripted.reply
        scripted.reply = '<tool_call>{"name": "weather"}</tool_call>'
        assert chat(client, QUESTION, tools=TOOLS, tool_choice="none").choices[0].message.content == scripted.reply
        assert "weather" not in scripted.prompt


def test_a_tokenizers_own_response_template_may_use_special_tokens():
    scripted = Scripted("qwen3", "<think>Hm</think>Yes")
    tokenizer = scripted.engine.tokenizer
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    fields = {"thinking": {"open": "<think>", "close": "</think>", "content": "text"}, "content": {"content": "text"}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    with serving(scripted.engine) as client:
        message = chat(client, QUESTION).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm", "Yes")
