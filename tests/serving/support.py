import random

import torch

from tests.models.case import VOCABULARY, Case

FULL = {"attn": {"layers": [1], "num_heads": 4, "num_kv_heads": 2}}
MOE = {"num_experts": 8, "top_k": 3, "intermediate_size": 16, "shared_size": 16}
RECURRENT = Case("gated_deltanet")
HYBRID = Case("gated_deltanet", "hybrid", FULL)
MOE_HYBRID = Case("gated_deltanet", "experts", FULL | {"moe": MOE})
SMALL = {"max_running": 3, "prefill_chunk": 16, "page_size": 4}


def draw(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(3, VOCABULARY) for _ in range(length)] for length in lengths]


def greedy(model, prompts, new):
    """What `generate` gives, in one left-padded batch."""
    width = max(map(len, prompts))
    ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    output = model.generate(
        input_ids=ids.clamp_min(0),
        attention_mask=(ids >= 0).long(),
        max_new_tokens=new,
        do_sample=False,
        use_cache=True,
    )
    return output[:, width:].tolist()


def tokens(results):
    return [result.token_ids for result in results]


def drain(engine):
    updates = []
    while engine.busy:
        updates += engine.step()
    return updates
