"""The engine's throughput over HTTP, beside `Engine.generate` on the same requests: `python -m benchmarks.server`.

On a GPU it runs the model and the requests of `benchmarks.hybrid`, and on a CPU smaller ones. All requests are sent at
once and streamed, by clients in another process. It prints JSON lines, which `python -m benchmarks.results` reads.
"""

import gc
import json
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
import uvicorn
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from benchmarks.hybrid import Requests, Result, mixed, print_results, qwen_shaped
from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM
from fla.serving import Engine
from fla.serving.http import Limits, create_app


def word_tokenizer(vocabulary: int) -> PreTrainedTokenizerFast:
    words = models.WordLevel({f"w{token}": token for token in range(vocabulary)}, "w0")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))


def workload(device: str) -> tuple[Engine, Requests]:
    if device == "cuda":
        model, requests, running = qwen_shaped(), mixed(), None
    else:
        config = GatedDeltaNetConfig(hidden_size=256, num_hidden_layers=4, num_heads=4, head_dim=64, expand_v=1)
        model, running = GatedDeltaNetForCausalLM(config).eval(), 32
        requests = mixed(64, (32, 256), (16, 128), config.vocab_size)
    requests.sort(key=lambda request: -request["max_new_tokens"])  # the order in which `generate` starts them
    return Engine(model, word_tokenizer(model.config.vocab_size), max_running=running, watch_model=False), requests


def in_process(engine: Engine, requests: Requests) -> float:
    """New tokens a second."""
    engine.clear_prefix_cache()
    start = time.perf_counter()
    results = engine.generate(requests, progress=False)
    return sum(len(result.token_ids) for result in results) / (time.perf_counter() - start)


def over_http(engine: Engine, requests: Requests) -> list[dict[str, Any]]:
    """Each request's number of new tokens, and the times of its events."""
    engine.clear_prefix_cache()
    app = create_app(engine, "model", limits=Limits(max_length=8192))
    fixed = {"model": "model", "temperature": 0, "ignore_eos": True}
    bodies = [fixed | {"prompt": request["prompt"], "max_tokens": request["max_new_tokens"]} for request in requests]
    with socket.create_server(("127.0.0.1", 0), backlog=len(requests)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        work = json.dumps({"port": listener.getsockname()[1], "bodies": bodies})
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            while thread.is_alive() and not server.started:
                time.sleep(0.01)
            command = [sys.executable, "-m", "benchmarks.http_clients"]
            return json.loads(subprocess.check_output(command, input=work, text=True))
        finally:
            server.should_exit = True
            thread.join()


def percentiles(seconds: list[float]) -> str:
    median, high = torch.tensor(seconds).quantile(torch.tensor([0.5, 0.99])).mul(1e3).tolist()
    return f"median {median:,.0f} ms, 99th percentile {high:,.0f} ms"


def summarise(replies: list[dict[str, Any]], engine_throughput: float) -> Iterator[Result]:
    served = sum(reply["tokens"] for reply in replies) / max(reply["times"][-1] for reply in replies)
    gaps = [later - earlier for reply in replies for earlier, later in pairwise(reply["times"])]
    figures = {
        "New tokens a second over HTTP": f"{served:,.0f}, or {served / engine_throughput:.0%} of the engine's",
        "First token, with the wait in the queue": percentiles([reply["times"][0] for reply in replies]),
        "Gap between a request's events, which under this load hold several tokens": percentiles(gaps),
    }
    return ({"suite": "server", "case": case, "Result": text} for case, text in figures.items())


def results(engine: Engine, requests: Requests) -> Iterator[Result]:
    """The engine's throughput is the mean of a run before and a run after."""
    short = [request | {"max_new_tokens": 2} for request in requests]
    in_process(engine, short)  # compiles the kernels
    over_http(engine, short[:4])  # imports what a first request needs
    before, replies, after = in_process(engine, requests), over_http(engine, requests), in_process(engine, requests)
    return summarise(replies, (before + after) / 2)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    engine, requests = workload(device)
    gc.freeze()  # as `fla serve` does
    print_results(results(engine, requests), device)
