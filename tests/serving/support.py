import copy
import random
from collections import Counter

import pytest
import torch

from fla.evals.user_input import byte_tokenizer
from fla.serving import Engine
from fla.serving.pooled_model import PooledModel
from tests.models.case import VOCABULARY, Case

FULL = {"attn": {"layers": [1], "num_heads": 4, "num_kv_heads": 2}}
MOE = {"num_experts": 8, "top_k": 3, "intermediate_size": 16, "shared_size": 16}
RECURRENT = Case("gated_deltanet")
HYBRID = Case("gated_deltanet", "hybrid", FULL)
MOE_HYBRID = Case("gated_deltanet", "experts", FULL | {"moe": MOE})
PAGES_AND_RING = [FULL["attn"], {"layers": [2], "num_heads": 4, "window_size": 6}]
ALL_POOLS = Case("gated_deltanet", changes={"num_hidden_layers": 3, "attn": PAGES_AND_RING})
SMALL = {"max_running": 3, "prefill_chunk": 16, "page_size": 4}
SCHEDULES = pytest.mark.parametrize(
    "where, packs",
    [
        pytest.param("cpu", False, id="cpu"),
        pytest.param("cpu", True, id="cpu-packed"),
        pytest.param("cuda", True, id="cuda", marks=pytest.mark.gpu),
    ],
)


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


class Letters:
    """A tokenizer with one character for each id."""

    def encode(self, text):
        return [ord(letter) - 48 for letter in text]

    def decode(self, ids, skip_special_tokens=False):
        return "".join(chr(48 + number) for number in ids)


def adapted(model, folder, targets=None, **settings):
    peft = pytest.importorskip("peft")
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    if model.config.model_type in ("mamba", "mamba2"):  # PEFT refuses it for these two types
        linear = [name for name in linear if not name.endswith("out_proj")]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=targets or linear, **{"r": 2, "lora_alpha": 3} | settings
    )
    wrapped = peft.get_peft_model(copy.deepcopy(model), config).eval()
    for name, parameter in wrapped.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.2)
    wrapped.save_pretrained(folder)
    return wrapped


def each(cases, slow):
    marked = [pytest.param(case, id=case.name, marks=[pytest.mark.slow] * slow(case)) for case in cases]
    return pytest.mark.parametrize("case", marked)


def pack_prompts(monkeypatch):
    """Schedules as on a GPU, whose attention pads no prompts: a long one starts in what another leaves of a step."""
    limits = PooledModel.limits.fget
    monkeypatch.setattr(PooledModel, "limits", property(lambda self: limits(self)._replace(pads_prompts=False)))


def tiny_engine(model, pages, snapshots, **sizes):
    roomy = Engine(model, prefix_cache_bytes=0, **sizes)._runner.capacity
    prefix = snapshots * (roomy.slot_bytes + roomy.page_bytes)
    memory = roomy.bytes + (pages - roomy.pages) * roomy.page_bytes + snapshots * roomy.slot_bytes
    engine = Engine(model, memory_bytes=memory, prefix_cache_bytes=prefix, **sizes)
    assert engine.stats.total_pages == pages and engine.stats.pool_bytes == memory
    return engine


CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'system' and not loop.first %}{{ raise_exception('the system message comes first') }}"
    "{% endif %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def chat_tokenizer():
    """One token for each byte, so a random model splits characters all the time. Id 256 ends a turn."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"type": "integer", "minimum": 3, "maximum": 40}},
    "required": ["ok", "size"],
    "additionalProperties": False,
}


def check_accounts(engine):
    scheduler, capacity = engine._scheduler, engine._runner.capacity
    snapshots = scheduler.prefixes.snapshots.values()
    users = Counter(page for owner in (*scheduler.running, *snapshots) for page in owner.pages)
    assert users == scheduler.pages.users
    assert sorted([*users, *scheduler.pages.free]) == list(range(1, capacity.pages + 1))
    assert sorted([*(s.slot for s in snapshots), *scheduler.prefixes.free_slots]) == list(capacity.snapshot_slots)
    assert len({request.slot for request in scheduler.running}) == len(scheduler.running) <= capacity.running
    assert scheduler.prefixes.bytes <= capacity.prefix_bytes


def fused_step(model):
    ids = torch.tensor(draw(9), device=model.device)
    model(ids, labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()
