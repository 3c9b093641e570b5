"""Trains a Gated DeltaNet from fixed weights on this repository's source, and writes each step's loss.

It uses only names that flash-linear-attention has too, so two environments' curves can be laid side by side.

python benchmarks/convergence.py ours.json
"""

import argparse
import json
import math
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fla
from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM


def starting_weights(model: Any, random: torch.Generator) -> dict[str, Tensor]:
    """Drawn in the order of their names, since two libraries need not initialise in the same order."""
    weights = {}
    for name, parameter in sorted(model.named_parameters()):
        x = torch.ones(parameter.shape)
        if name.endswith("A_log"):
            x.uniform_(1, 16, generator=random).log_()
        elif name.endswith("dt_bias"):
            x.uniform_(math.log(0.001), math.log(0.1), generator=random)
        elif x.ndim > 1:
            x.normal_(0, 0.02, generator=random)
        weights[name] = x
    return weights


def run(seed: int, text: Tensor, steps: int, rows: int, length: int, hidden_size: int) -> dict[str, Any]:
    """The model is in bfloat16, and the optimiser keeps float32 copies."""
    random, device = torch.Generator().manual_seed(seed), text.device
    sizes: Any = {"hidden_size": hidden_size, "num_heads": hidden_size // 128, "head_dim": 128, "expand_v": 1}
    with device:
        model = GatedDeltaNetForCausalLM(GatedDeltaNetConfig(**sizes, num_hidden_layers=2, vocab_size=256)).bfloat16()
    weights = starting_weights(model, random)
    starts = torch.randint(len(text) - length, (steps, rows), generator=random)
    checksum = [zlib.crc32(x.numpy().tobytes()) for x in (*weights.values(), starts, text.cpu())]
    parameters, masters = [model.get_parameter(name) for name in weights], [x.to(device) for x in weights.values()]
    optimizer, losses = torch.optim.AdamW(masters, betas=(0.9, 0.95), fused=True), []
    for step, chosen in enumerate(starts.to(device)):
        for parameter, master in zip(parameters, masters, strict=True):
            parameter.detach().copy_(master)
        batch = text.unfold(0, length, 1)[chosen].long()
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        for master, gradient in zip(masters, torch.autograd.grad(loss, parameters), strict=True):
            master.grad = gradient.float().contiguous()
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.param_groups[0]["lr"] = 1e-3 * min((step + 1) / 30, (1 + math.cos(math.pi * step / steps)) / 2)
        optimizer.step()
        losses.append(loss.detach())
    return {"seed": seed, "weights_and_data": zlib.crc32(str(checksum).encode()), "loss": torch.stack(losses).tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    for flag, default in {"--steps": 300, "--rows": 8, "--length": 2048, "--hidden-size": 1024}.items():
        parser.add_argument(flag, type=int, default=default)
    sizes = vars(parser.parse_args())
    output, runs = sizes.pop("output"), []
    source = b"".join(path.read_bytes() for path in sorted((Path(__file__).parents[1] / "fla").rglob("*.py")))
    text = torch.frombuffer(bytearray(source), dtype=torch.uint8).to("cuda" if torch.cuda.is_available() else "cpu")
    for seed in (0, 1):
        runs.append(run(seed, text, **sizes))
        output.write_text(json.dumps({"library": fla.__file__, **sizes, "runs": runs}))
        print(f"seed {seed}: the last loss is {runs[-1]['loss'][-1]:.4f}")


if __name__ == "__main__":
    main()
