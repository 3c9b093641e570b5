"""The parts that converted hybrids are made of give the loss and the gradients of one process."""

import pytest

from tests.distributed.compare import MOE, assert_matches_one_process
from tests.distributed.ranks import on_ranks
from tests.models.cases_mixed import ATTENTION, MLA, SIDE_BY_SIDE, STREAMS

HYBRIDS = {
    "gated_deltanet": {
        "zero_centered_norm": True,
        "attn": {"layers": [1], "num_heads": 4, "num_kv_heads": 2},
        "attn_options": {"qk_norm": True, "qk_norm_kind": "zero_centered", "use_output_gate": True},
        "kept_tensors": {"mtp.fc.weight": [3, 4]},
    },
    "kda": {"output_gate_bias": False, "layer_overrides": {"layers": [1], "mixer": MLA | {"use_rope": False}}},
    "mamba2": {
        "num_hidden_layers": 4,
        "n_groups": 2,
        "multipliers": {"embedding": 3, "residual": 0.6, "logits": 0.5},
        "moe": MOE | {"layers": [3], "activation": "sqrelu", "latent_size": 8},
        "layer_overrides": [
            {"layers": [1], "mixer": None, "mlp": {"type": "UngatedMLP", "intermediate_size": 48}},
            {"layers": [2], "mixer": ATTENTION | {"softmax_scale": 0.4}},
            {"layers": [3], "mixer": None},
        ],
    },
    "transformer": {
        "layer_overrides": [
            {"layers": [0], "mixer": {"type": "GatedShortConv", "use_bias": True}},
            {"layers": [1], "post_norm": True},
        ]
    },
}
FALCON = {"layer_overrides": {"mixer": SIDE_BY_SIDE}}


def compare_all(axis):
    for model_type, changes in HYBRIDS.items():
        if axis != "ep" or "moe" in changes:
            assert_matches_one_process({axis: 2}, model_type, changes, count=2)
    if axis != "ep":
        assert_matches_one_process(
            {axis: 2}, "transformer", {"tp": STREAMS, "cp": STREAMS | FALCON, "pp": FALCON}[axis], count=2
        )


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["tp", "cp", "pp", "ep"])
def test_loss_and_gradients(axis):
    on_ranks(2, compare_all, axis)
