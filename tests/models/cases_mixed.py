"""Models whose layers have different mixers, or only one sublayer."""

from tests.models.case import Case

MLA = {
    "type": "MultiheadLatentAttention",
    "num_heads": 2,
    "q_lora_rank": None,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "qk_head_dim": None,
    "v_head_dim": 16,
}
ATTENTION = {"type": "Attention", "num_heads": 4, "num_kv_heads": 2, "rotary_dim": 0}
SMALL = {"head_dim": 16, "state_size": 16}
HALF_BLOCKS = [  # the first layer has no state at all
    {"layers": [0], "mixer": None, "mlp": {"type": "UngatedMLP", "intermediate_size": 48}},
    {"layers": [2], "mixer": ATTENTION},
    {"layers": [3], "mixer": None},
]
LAST_IS_SPARSE = {"layers": [3], "num_experts": 4, "top_k": 4, "intermediate_size": 16}
SIDE_BY_SIDE = {"type": "ParallelMambaAttention", "mamba": SMALL, "attention": {"num_heads": 4}, "mamba_out": 0.5}
BOTH_LINEAR = SIDE_BY_SIDE | {"attention": {"type": "GatedDeltaNet", "num_heads": 2, "head_dim": 16, "expand_v": 1}}
INDEXED = {"type": "IndexedAttention", "num_heads": 4, "index_head_dim": 16, "index_group_size": 2, "index_budget": 6}
STREAMS = {"residual_streams": {"count": 3, "rank": 5}, "norm_eps": 1e-3}
NGRAMS = {"multipliers": [2**55 + 1, 3**35, 7**19], "head_sizes": [23, 29, 31, 37], "head_dim": 6, "boundary_token": 9}


def mixed(model_type, variant, **changes):
    return Case(model_type, variant, changes, whole_contract=True)


CASES = [
    mixed("kda", "mla", norm_eps=1e-3, layer_overrides={"layers": [1], "mixer": MLA}),
    mixed("mamba2", "attention", **SMALL, layer_overrides={"layers": [1], "mixer": ATTENTION}),
    mixed("mamba2", "half-blocks", **SMALL, num_hidden_layers=4, layer_overrides=HALF_BLOCKS, moe=LAST_IS_SPARSE),
    mixed("transformer", "side-by-side", **STREAMS, layer_overrides={"layers": [0], "mixer": SIDE_BY_SIDE}),
    mixed("transformer", "two-recurrences", norm_eps=1e-3, layer_overrides={"layers": [0], "mixer": BOTH_LINEAR}),
    mixed("gated_deltanet", "ngrams", **STREAMS, layer_overrides={"layers": [1], "ngrams": NGRAMS}),
    Case(
        "transformer",
        "indexed",
        {"layer_overrides": {"mixer": INDEXED}},
        unused=(".index_",),
    ),  # the indexer only chooses
]
