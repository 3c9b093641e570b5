"""transformers' own hybrid models, once with this library and once as if it were not installed."""

import functools
import importlib
import importlib.util
import sys
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
import transformers
from transformers.integrations import hub_kernels
from transformers.utils import import_utils

from tests.support.compare import assert_near, relative_error

SHARED = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "dtype": torch.float32,  # without one, 4.57 calls a function that torch lacks whenever it finds `fla`
}
# All models have the same heads, so that they share their kernels.
HEADS = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
# No layer has experts: a rounding could change the router's choice.
MODELS = {
    "qwen3_next": ("Qwen3Next", "gated_delta_rule", HEADS | {"head_dim": 32, "mlp_only_layers": [0, 1]}),
    "qwen3_5": ("Qwen3_5", "gated_delta_rule", HEADS | {"head_dim": 32}),
    "olmo_hybrid": ("OlmoHybrid", "gated_delta_rule", HEADS),
    "kimi_linear": (
        "KimiLinear",
        "kda",
        {"linear_head_dim": 64, "linear_num_heads": 2, "mlp_layer_types": ["dense", "dense"], "kv_lora_rank": 16},
    ),
}
LENGTH, NEW_TOKENS = 80, 5

pytestmark = [
    pytest.mark.parametrize("name", MODELS),
    pytest.mark.parametrize(
        "where, dtype",
        [("cpu", torch.float32), ("cpu", torch.bfloat16), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)],
        ids=["cpu-float32", "cpu-bfloat16", "cuda-bfloat16"],
    ),
]


@contextmanager
def detection(installed, where):
    """Only 5.15 to 5.24 send CPU tensors here. The other releases are told that the CPU is a GPU."""
    probes = [import_utils.is_flash_linear_attention_available, import_utils.is_torch_cuda_available]
    forget = [probe.cache_clear for probe in probes if hasattr(probe, "cache_clear")]
    with pytest.MonkeyPatch.context() as patch:
        if not installed:
            patch.setitem(sys.modules, "fla", None)
        elif where == "cpu":
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
        for clear in forget:
            clear()
        try:
            yield
        finally:
            for clear in forget:
                clear()


def import_afresh_and_build(name, installed, where):
    """A model's file looks for `fla` as it is imported, so each model gets a fresh copy of the file."""
    stem, _, fields = MODELS[name]
    path = f"transformers.models.{name}.modeling_{name}"
    importlib.import_module(path)
    spec = importlib.util.find_spec(path)
    file = importlib.util.module_from_spec(spec)
    with detection(installed, where):
        spec.loader.exec_module(file)
    model_class = getattr(file, f"{stem}ForCausalLM")
    with pytest.MonkeyPatch.context() as patch:
        if where == "cpu":
            patch.setattr(torch.cuda, "current_device", lambda: "cpu")  # where old releases put the gated norm
        return model_class(model_class.config_class(**SHARED, **fields)).to(where)


@pytest.fixture
def calls(name, monkeypatch):
    """How often each form of the model's recurrence has run."""
    if not importlib.util.find_spec(f"transformers.models.{name}"):
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    counts, family = Counter(), MODELS[name][1]
    file = importlib.import_module(f"fla.ops.{family}")

    def counted(form, function):
        @functools.wraps(function)  # transformers reads the signature
        def call(*args, **kwargs):
            counts[form] += 1
            return function(*args, **kwargs)

        return call

    for form in ("chunk", "fused_recurrent"):
        monkeypatch.setattr(file, f"{form}_{family}", counted(form, getattr(file, f"{form}_{family}")))
    return counts


@pytest.fixture
def models(name, where, dtype, calls):
    """With this library, without it, and without it in float32. All hold the same weights."""
    ours, theirs, exact = (import_afresh_and_build(name, installed, where) for installed in (True, False, False))
    for key, weight in ours.named_parameters():
        if key.endswith("A_log"):
            weight.data.uniform_(-4, -3)  # the initial decay is so fast that a lost state would not show
    for model in (theirs, exact):
        model.load_state_dict(ours.to(dtype).state_dict())
    return ours, theirs.to(dtype), exact


def assert_as_accurate(ours, theirs, exact, dtype, name):
    """In bfloat16 the whole model rounds, so transformers' own error is the measure."""
    tolerance = 1e-4 if dtype == torch.float32 else 0.02 + 2 * relative_error(theirs, exact)
    assert_near(ours, exact, tolerance, name)


def test_logits_and_gradients_equal_the_pytorch_path(models, calls, where, dtype):
    ids = torch.randint(1, 64, (2, LENGTH)).to(where)
    results = []
    for model in models:
        output = model(ids, labels=ids)
        output.loss.backward()
        results.append({"logits": output.logits} | {key: weight.grad for key, weight in model.named_parameters()})
        assert calls == {"chunk": 1}  # the first model made the call, and the others made none
    for key in results[0]:
        assert_as_accurate(*(result[key] for result in results), dtype, key)


def test_cached_greedy_generation_equals_the_pytorch_path(models, calls, where, dtype):
    ours, theirs, exact = (model.eval() for model in models)
    ids = torch.randint(1, 64, (2, LENGTH)).to(where)
    settings = {"attention_mask": torch.ones_like(ids), "max_new_tokens": NEW_TOKENS, "do_sample": False}
    output = ours.generate(ids, output_logits=True, return_dict_in_generate=True, **settings)
    assert calls == {"chunk": 1, "fused_recurrent": NEW_TOKENS - 1}
    with torch.no_grad():
        uncached = [model(output.sequences[:, :-1]).logits[:, -NEW_TOKENS:] for model in (theirs, exact)]
    assert_as_accurate(torch.stack(output.logits, 1), *uncached, dtype, "logits")
    if dtype == torch.float32:  # in bfloat16 the two best tokens can tie
        assert torch.equal(output.sequences, theirs.generate(ids, **settings))
