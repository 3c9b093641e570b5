"""A training step on 8 completions of 256 tokens after a prompt of 2,048: with the prompt shared, and as full passes.

python -m benchmarks.shared_prompt    # on a GPU if there is one, and else with a smaller model on the CPU

Sharing runs 4.5 times fewer tokens, but in two passes, so it launches twice as many kernels.
"""

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.meters import describe, wall_ms
from fla.training import completion_log_probs

PROMPT, COMPLETIONS, LENGTH = 2048, 8, 256
SIZES = {
    "cuda": [
        {"hidden_size": 4096, "num_hidden_layers": 8, "num_heads": 32, "head_dim": 128, "vocab_size": 32000},
        {"hidden_size": 2048, "num_hidden_layers": 16, "num_heads": 16, "head_dim": 128, "vocab_size": 32000},
    ],
    "cpu": [{"hidden_size": 128, "num_hidden_layers": 2, "num_heads": 2, "head_dim": 64, "vocab_size": 256}],
}


def compare(sizes: dict[str, int], device: str) -> str:
    config = AutoConfig.for_model("gated_deltanet", expand_v=1, **sizes)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config).train()
    model.to(torch.bfloat16 if device == "cuda" else torch.float32)
    prompt = torch.randint(config.vocab_size, (1, PROMPT), device=device)
    completions = torch.randint(config.vocab_size, (COMPLETIONS, LENGTH), device=device)

    def shared() -> None:
        (-completion_log_probs(model, prompt, completions[None]).mean()).backward()

    def full() -> None:
        ids = torch.cat([prompt.expand(COMPLETIONS, -1), completions], 1)
        logits = model(ids, logits_to_keep=LENGTH + 1).logits[:, :-1]
        F.cross_entropy(logits.float().flatten(0, 1), completions.flatten()).backward()

    shared_ms, full_ms = (wall_ms(step, calls=1, repeats=3, device=device) for step in (shared, full))
    return f"full passes {full_ms:.0f} ms, shared prompt {shared_ms:.0f} ms: {full_ms / shared_ms:.1f} times as fast"


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"On {describe(device)}")
    for sizes in SIZES[device]:
        print(
            f"{sizes['num_hidden_layers']} layers of width {sizes['hidden_size']}: {compare(sizes, device)}", flush=True
        )


if __name__ == "__main__":
    main()
