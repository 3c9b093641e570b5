"""What it takes to run the manual's shell commands as small jobs: their input files, and flags that shrink them."""

import json
from pydoc_data.topics import topics

from tests.support.stand_ins import SMOL, write_stand_ins

TINY = "--hidden-size 32 --layers 1 --batch-size 2"
# These go last, so they override what the manual gives.
SMALL = {
    "chat": "--max-new-tokens 4",
    "generate": "--max-new-tokens 4",
    "serve": "--port 0 --memory-bytes 50000000",
    "train": "--steps 2 --length 32",
    "convert": "",
    "linearize": "--tokens 1280 --write 256 --length 32 --batch-size 4 --context 256 --requests 2",
    "doctor": "",
    "eval harness": "--tasks my_task.yaml",  # a built-in task would download its data
    "eval perplexity": "--max-tokens 200",
    "eval needle": "--lengths 256 --depths 50 --trials 1",
    "eval compare": f"{TINY} --tokens 128 --length 16",
    "eval synthetic": f"{TINY} --steps 2 --seeds 0 --train-size 4 --test-sizes 4 --test-rows 2",
}


def subcommand(words):
    return " ".join(words[1 : 3 if words[1] == "eval" else 2])


def shrunk(words):
    """The arguments of an `fla` command, for a small job on the CPU."""
    device = [] if subcommand(words) in ("train", "convert") else ["--device", "cpu"]
    return [*(word for word in words[1:] if word != "--cuda-graph"), *SMALL[subcommand(words)].split(), *device]


def write_inputs(folder):
    write_stand_ins(folder)
    (folder / "book.txt").write_text(topics["specialnames"][:12000], "utf-8")
    (folder / "questions.jsonl").write_text(json.dumps({"question": "1 + 1 =", "choices": ["2", "3"], "answer": 0}))
    task = {"task": "mine", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer"}
    (folder / "my_task.yaml").write_text(json.dumps(task))
    (folder / "runs").mkdir()
    (folder / "runs" / "pirate-merged").symlink_to(folder / SMOL)  # a tutorial's Python part writes it
