"""`fla serve`."""

import argparse
import gc
import os
import socket

import uvicorn

from fla.cli.loading import load_model
from fla.serving import Engine, Speculation
from fla.serving.http import Limits, create_app
from fla.utils.checks import check_counts


def run(arguments: argparse.Namespace) -> None:
    limits = Limits(arguments.max_length, arguments.max_body_bytes, arguments.max_choices, arguments.max_pending)
    check_counts(0, shutdown_seconds=arguments.shutdown_seconds)
    api_key = os.environ.get("FLA_API_KEY") if arguments.api_key is None else arguments.api_key
    if not arguments.host:
        raise ValueError("--host is empty")
    is_ipv6 = ":" in arguments.host
    # Before the model loads, so that a port in use is reported at once.
    address, family = (arguments.host, arguments.port), socket.AF_INET6 if is_ipv6 else socket.AF_INET
    with socket.create_server(address, family=family) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, so no token waits
        app = create_app(_load_engine(arguments), arguments.name or arguments.model, api_key=api_key, limits=limits)
        host = f"[{arguments.host}]" if is_ipv6 else arguments.host
        print(
            f"Serving {arguments.name or arguments.model} at http://{host}:{listener.getsockname()[1]}/v1", flush=True
        )
        gc.collect()
        gc.freeze()  # or else a full collection walks all of torch and transformers, and stalls every stream
        uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=arguments.shutdown_seconds)).run([listener])


def _load_engine(arguments: argparse.Namespace) -> Engine:
    engine = Engine(
        *load_model(arguments),
        max_running=arguments.max_running,
        prefill_chunk=arguments.prefill_chunk,
        max_queue=arguments.max_pending,
        memory_bytes=arguments.memory_bytes,
        prefix_cache_bytes=arguments.prefix_cache_bytes,
        watch_model=False,  # nothing else in this process has the model
        speculation=_speculation(arguments),
        deterministic=arguments.deterministic,
    )
    for name, folder in arguments.adapter or ():
        engine.load_adapter(name, folder)
    return engine


def _speculation(arguments: argparse.Namespace) -> Speculation | None:
    if arguments.speculate is None:
        return None
    if arguments.speculate in ("lookup", "mtp"):
        return Speculation(arguments.speculate)
    return Speculation(load_model(argparse.Namespace(**vars(arguments) | {"model": arguments.speculate}))[0])
