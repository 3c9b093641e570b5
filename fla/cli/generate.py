"""`fla generate`, and the parts of it that `fla chat` shares."""

import argparse
import sys
from typing import Any

from fla.cli.loading import load_model
from fla.evals.user_input import read_text
from fla.serving import Engine, SamplingParams

_ADAPTER = "adapter"


def run(arguments: argparse.Namespace) -> None:
    params, text = sampling_params(arguments), read_text(arguments.text) if arguments.text else arguments.prompt
    if not text:
        raise ValueError("the prompt is empty")
    prompt = [{"role": "user", "content": text}] if arguments.chat else text
    print_reply(load_engine(arguments), prompt, params)


def sampling_params(arguments: argparse.Namespace) -> SamplingParams:
    return SamplingParams(
        max_new_tokens=arguments.max_new_tokens,
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
        min_p=arguments.min_p,
        repetition_penalty=arguments.repetition_penalty,
        seed=arguments.seed,
        adapter=_ADAPTER if arguments.adapter else None,
        stream_text=True,
    )


def load_engine(arguments: argparse.Namespace) -> Engine:
    engine = Engine(*load_model(arguments), max_running=1, watch_model=False)
    if arguments.adapter:
        engine.load_adapter(_ADAPTER, arguments.adapter)
    return engine


def print_reply(engine: Engine, prompt: Any, params: SamplingParams) -> str:
    """Prints the reply as it comes, and returns it."""
    result = engine.submit(prompt, params)
    while engine.busy:
        print("".join(update.text for update in engine.step()), end="", flush=True)
    print()
    if result.error is not None:
        sys.exit(f"Generation failed: {result.error}")
    return result.text or ""
