"""The example that runs transformers' own server on a model of ours."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from http.client import HTTPConnection

import pytest
import torch

from tests.support.processes import ROOT
from tests.support.tiny_models import tiny_model
from tests.support.trainers import word_tokenizer

JSON = {"Content-Type": "application/json"}


@pytest.mark.slow
def test_a_chat_request_gets_the_greedy_tokens(tmp_path):
    for name in ("openai", "uvicorn", "transformers.cli.serving"):
        pytest.importorskip(name)
    model, tokenizer = tiny_model("hybrid"), word_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, ROOT / "examples/transformers_serve.py", tmp_path, "--device", "cpu"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    command += ["--host", "127.0.0.1", "--port", str(port)]
    server = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
    request = {"model": str(tmp_path), "messages": [{"role": "user", "content": "5 6 7"}]}
    request |= {"max_tokens": 6, "temperature": 0}
    try:
        for _ in range(300):
            assert server.poll() is None
            connection = HTTPConnection("127.0.0.1", port, timeout=120)
            try:
                connection.request("POST", "/v1/chat/completions", json.dumps(request), JSON)
                break
            except ConnectionRefusedError:
                time.sleep(1)
        reply = json.load(connection.getresponse())
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # with the process that holds the model
        server.wait()
    expected = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6, do_sample=False)[0, 3:]
    text = reply["choices"][0]["message"]["content"]
    assert text.split() == tokenizer.decode(expected, skip_special_tokens=True).split() != []
