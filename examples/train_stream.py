"""Trains on one long sequence in constant memory: the state runs through all of it, the gradients through a window.

python examples/train_stream.py                  # 1,000,000 bytes of English text, as one sequence
python examples/train_stream.py --text book.txt --output runs/stream
"""

import argparse
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from fla.evals.user_input import positive, read_text
from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM
from fla.models.utils import Cache
from fla.training import parameter_groups
from fla.utils.tree import tensors_in

SMALL_MODEL: dict[str, Any] = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_heads": 2,
    "head_dim": 32,
    "expand_v": 1.0,
}
REPORTS = 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="text file, repeated as needed (default: Python's help topics)")
    parser.add_argument("--tokens", type=positive, default=1_000_000, help="in the sequence (default: %(default)s)")
    parser.add_argument("--window", type=positive, default=2000, help="tokens in a step (default: %(default)s)")
    parser.add_argument("--output", type=Path, help="folder for the model")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    stream = cycle((read_text(arguments.text) if arguments.text else "\n".join(topics.values())).encode())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = GatedDeltaNetForCausalLM(GatedDeltaNetConfig(vocab_size=256, **SMALL_MODEL)).to(device).train()
    optimizer = torch.optim.AdamW(parameter_groups(model), lr=5e-3)

    cache, last = Cache(), next(stream)
    starts = range(0, arguments.tokens, arguments.window)
    for step, start in enumerate(starts, 1):
        window = [last, *islice(stream, min(arguments.window, arguments.tokens - start))]
        ids, last = torch.tensor([window], device=device), window[-1]
        loss = model(ids[:, :-1], shift_labels=ids[:, 1:], past_key_values=cache, use_cache=True).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        cache.detach()
        if step % max(len(starts) // REPORTS, 1) == 0 or step == len(starts):
            size = sum(x.nbytes for x in tensors_in(list(cache)))
            peak = f", at most {torch.cuda.max_memory_allocated():,} on the GPU" if device == "cuda" else ""
            print(f"{cache.get_seq_length():,} tokens: loss {loss.item():.3f}, state of {size:,} bytes{peak}")
    if arguments.output:
        model.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
