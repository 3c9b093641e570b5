from tests.models.case import Case

LOOPS = {"compile": "its PyTorch path loops over blocks of queries, whose number follows the length"}
GROUPED = {"num_heads": 4, "num_kv_heads": 2}
NORMED = GROUPED | {"qkv_bias": True, "qk_norm": True}
CACHED = {"use_cache": True}  # these two configs default to no cache
# Rounding to bfloat16 can change which blocks a token chooses. So the plain cases, which run in it, choose them all.
NSA = GROUPED | {"block_size": 3, "block_counts": 4, "window_size": 5}
MOBA = {"moba_chunk_size": 4, "moba_topk": 3}


def case(model_type, variant="", changes=None, **fields):
    return Case(model_type, variant, changes or {}, **{"lacks": LOOPS} | fields)


CASES = [
    case("forgetting_transformer"),
    case("forgetting_transformer", "options", NORMED | {"use_output_gate": True}),
    case("path_attn"),
    case("path_attn", "gated", GROUPED | {"use_forget_gate": True, "use_low_rank_w": False}, length=75),
    case("path_attn", "plain", {"use_w_shortconv": False}),
    case("nsa", changes=NSA | {"block_counts": 32}),
    case("nsa", "sparse", NSA),
    case("nsa", "no-window", NSA | {"window_size": None, "qkv_bias": True}),
    case("moba", changes=MOBA | {"moba_topk": 32}),
    case("moba", "sparse", MOBA | NORMED | {"use_output_gate": True}),
    case("deltaformer", changes=CACHED, lacks=LOOPS | {"hybrid": "its checkpoints were trained without `attn`"}),
    case("deltaformer", "options", NORMED),
    case("wall_transformer", changes={"gate_init_bias": 2.0}),
    case(
        "wall_transformer",
        "options",
        NORMED | {"gate_init_bias": 2.0, "window_size": 5, "use_output_gate": True, "use_scalar_gate": True},
    ),
    case("parallax"),
    case("parallax", "options", NORMED | {"window_size": 5}),
    case("stickbreaking_attn", changes=CACHED),
    case("stickbreaking_attn", "options", NORMED | {"attend_current": True}),
]
