"""A real server on a free port of 127.0.0.1, on a thread of the test's process."""

import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import openai
import uvicorn

from fla.serving.http import create_app

KEY = "a key"


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serving(engine, name="tiny", **options):
    """Yields a client."""
    app = create_app(engine, name, api_key=KEY, **options)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=10))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=120) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def send(client, path, body=None, key=KEY, **options):
    """Starts a plain HTTP request, and returns its connection."""
    connection = HTTPConnection("127.0.0.1", client.base_url.port, timeout=120)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, body, {"Authorization": f"Bearer {key}"}, **options)
    return connection


def fetch(client, path, body=None, **options):
    """Returns the status and the text."""
    with closing(send(client, path, body, **options)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def metric(client, name):
    lines = fetch(client, "/metrics")[1].splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith((f"{name} ", f"{name}{{")))


def chat(client, messages, **options):
    """The reply to a plain request, after checking that a streamed one gets the same."""
    options = {"model": "tiny", "messages": messages, "temperature": 0} | options
    whole = client.chat.completions.create(**options)
    *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    assert last.usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        own = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for field in ("content", "reasoning_content"):
            streamed = "".join(getattr(part.delta, field, None) or "" for part in own)
            assert streamed == (getattr(choice.message, field, None) or "")
        calls = [(call.index, call.function.to_dict()) for part in own for call in part.delta.tool_calls or ()]
        assert calls == list(enumerate(call.function.to_dict() for call in choice.message.tool_calls or ()))
    return whole


def transformers_reply(model, tokenizer, prompt, new):
    """The greedy text for a chat or a text."""
    if isinstance(prompt, str):
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    output = model.generate(**inputs, max_new_tokens=new, do_sample=False, eos_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
