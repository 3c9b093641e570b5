"""Trains a small language model on several ranks. Started again, on any mesh, it goes on from its last checkpoint.

torchrun --standalone --nproc-per-node 2 examples/train_distributed.py --output runs/ranks
torchrun --standalone --nproc-per-node 4 examples/train_distributed.py --output runs/ranks --cp 2 --steps 200
"""

import argparse
import math
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from fla.distributed import parallelize
from fla.evals.user_input import positive, read_config, read_text

SMALL_MODEL = {"hidden_size": 128, "num_hidden_layers": 2, "num_heads": 2, "head_dim": 64, "intermediate_size": 384}
SPLITS = {"pp": "pipeline stages", "cp": "parts of the context", "ep": "groups of experts", "tp": "groups of heads"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True, help="folder for checkpoints, which all ranks see")
    parser.add_argument("--text", type=Path, help="text file to learn, as bytes (default: Python's help topics)")
    parser.add_argument("--config", type=Path, help="config.json of the model (default: a small Gated DeltaNet)")
    for axis, meaning in SPLITS.items():
        parser.add_argument(f"--{axis}", type=positive, default=1, help=f"{meaning}; FSDP takes the other ranks")
    parser.add_argument("--steps", type=positive, default=100, help="the step to stop at (default: %(default)s)")
    parser.add_argument("--save-every", type=positive, default=50, help="(default: %(default)s steps)")
    parser.add_argument("--batch-size", type=positive, default=8, help="rows in a step, of all ranks (default: 8)")
    parser.add_argument("--micro-batches", type=positive, default=1, help="parts of a rank's rows (default: 1)")
    parser.add_argument("--length", type=positive, default=256, help="tokens in a row (default: %(default)s)")
    parser.add_argument("--learning-rate", type=float, default=3e-3, help="(default: %(default)s)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this script with torchrun")
    if not 0 < arguments.learning_rate < math.inf:
        parser.error(f"--learning-rate must be a positive number, got {arguments.learning_rate}")
    return arguments


def train(arguments: argparse.Namespace) -> None:
    pp, cp, ep, tp = (getattr(arguments, axis) for axis in SPLITS)
    dp, rest = divmod(dist.get_world_size(), pp * cp * ep * tp)
    if rest:
        sys.exit(f"--pp, --cp, --ep and --tp multiply to {pp * cp * ep * tp}, which does not divide the ranks")
    if arguments.batch_size % (parts := dp * ep * arguments.micro_batches):
        sys.exit(f"--batch-size must be a multiple of {parts}: the ranks with data of their own times --micro-batches")
    text = torch.tensor(list((read_text(arguments.text) if arguments.text else "".join(topics.values())).encode()))
    if not 2 <= arguments.length <= len(text):
        sys.exit(f"--length must be between 2 and the text's {len(text)} bytes")
    rows = text.unfold(0, arguments.length, 1)

    config = (
        read_config(arguments.config) if arguments.config else AutoConfig.for_model("gated_deltanet", **SMALL_MODEL)
    )
    config.vocab_size, config.pad_token_id = 256, None
    torch.manual_seed(0)
    mesh = dist.init_device_mesh(arguments.device, (pp, dp, cp, ep, tp), mesh_dim_names=("pp", "dp", "cp", "ep", "tp"))
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config).float().train()
        parallel = parallelize(model, mesh, param_dtype=torch.bfloat16 if arguments.device == "cuda" else None)
    except ValueError as error:
        sys.exit(str(error))
    optimizer = torch.optim.AdamW(model.parameters(), arguments.learning_rate)

    for step in range((parallel.load(arguments.output, optimizer) or 0) + 1, arguments.steps + 1):
        # A step's rows depend on its number alone, so a run on another mesh reads the same text.
        chosen = torch.randint(len(rows), (arguments.batch_size,), generator=torch.Generator().manual_seed(step))
        own = rows[chosen].chunk(parallel.data_ranks)[parallel.data_rank]
        loss = parallel.step(*({"input_ids": ids, "labels": ids} for ids in own.chunk(arguments.micro_batches)))
        parallel.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.5f}", flush=True)
        if step % arguments.save_every == 0 or step == arguments.steps:
            parallel.save(arguments.output, step, optimizer)


def main() -> None:
    arguments = parse_arguments()
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    train(arguments)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
