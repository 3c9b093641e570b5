from tests.models.case import Case

SMALL = {"head_dim": 16, "state_size": 16}
ATTENTION_FIRST = {"attn": {"layers": [0], "num_heads": 4}, "num_hidden_layers": 3}

CASES = [
    Case("mamba"),
    Case("mamba2"),
    Case("mamba2", "groups", SMALL | {"n_groups": 2, "D_has_hdim": True, "use_bias": True, "hidden_act": "gelu"}),
    Case("mamba3", changes=SMALL),
    Case("mamba3", "mimo", SMALL | {"is_mimo": True, "mimo_rank": 3, "n_groups": 2, "is_outproj_norm": True}),
    Case("log_linear_mamba2", changes=SMALL),
    Case("samba", changes={"attn": {"layers": [1], "num_heads": 4, "num_kv_heads": 2, "window_size": 6}}),
    Case("rwkv6"),
    Case("rwkv7"),
    Case("rwkv7", "attention-first", ATTENTION_FIRST | {"value_dim": 128, "fuse_norm": False}),
    Case("rodimus", changes={"ska_attn": {"num_heads": 2, "window_size": 6, "qk_norm": True}}),
    Case("rodimus", "plain", {"block_type": "rodimus", "use_short_conv": False}),
]
