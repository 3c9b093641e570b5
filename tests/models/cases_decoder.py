from tests.models.case import Case

RECOMPUTES = {"graph": "it recomputes the prefix", "compile": "the host chooses the chunk size and counts the chunks"}
MOE = {"num_experts": 8, "top_k": 3, "intermediate_size": 16, "shared_size": 16, "aux_loss_scale": 0.01}
LOCAL_AND_GLOBAL = [{"head_dim": 16, "window_size": 8}, {"layers": [1], "window_size": None, "rotary_dim": 0}]

CASES = [
    Case("transformer"),
    Case("transformer", "options", {"num_kv_heads": 1, "qkv_bias": True, "qk_norm": True, "window_size": 8}),
    Case("transformer", "experts", {"moe": MOE, "attn_options": LOCAL_AND_GLOBAL}),
    Case("gated_deltanet", "o_bias", {"attn": {"layers": [1], "num_heads": 4, "rotary_dim": 8, "o_bias": True}}),
    Case("memory_attn"),
    Case("memory_attn", "options", {"num_kv_heads": 1, "qkv_bias": True, "qk_norm": True, "window_size": 8}),
    Case("bitnet"),
    Case("mla"),
    Case("mla", "window", {"window_size": 8, "q_lora_rank": None, "v_head_dim": 8}),
    Case("yoco"),
    Case("yoco", "swa", {"self_decoder_attn": {"type": "swa", "num_heads": 4, "num_v_heads": 2, "window_size": 8}}),
    Case("yoco", "retention", {"self_decoder_attn": {"type": "gated_retention", "num_heads": 2}, "moe": MOE}),
    Case("cat", lacks=RECOMPUTES),
]
