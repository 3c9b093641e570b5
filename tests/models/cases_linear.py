from tests.models.case import Case

CONV = {"use_short_conv": True}
GROUPED = {"num_heads": 4, "num_kv_heads": 2}
# A first token's output is q.k times v, so near q.k = 0 a norm with a tiny epsilon magnifies rounding without bound.
STEADY = {"norm_eps": 1e-3}
CASES = [
    Case("linear_attn"),
    Case("linear_attn", "normalised", {"feature_map": "hedgehog", "norm_feature_map": True, **GROUPED}),
    Case("retnet"),
    Case("gla"),
    Case("hgrn"),
    Case("hgrn2"),
    Case("lightnet"),
    Case("lightnet", "conv", CONV),
    Case("abc"),
    Case("gsa"),
    # The CPU and the GPU draw different noise.
    Case("raven", changes={"add_gumbel_noise": False}, every_route={"topk": 16}),
    Case("raven", "rotary", {"use_rope": True, "decay_type": "GLA", "use_output_gate": True, **GROUPED}),
    Case("cyclic_flow_attention"),
    Case("mesa_net", changes=STEADY),
    Case("delta_net", changes=STEADY),
    Case("gated_deltaproduct", changes={"use_forget_gate": True, **STEADY}),
    Case("kda", changes=STEADY),
    Case("comba", changes=STEADY),
    Case("precond_gated_deltanet", changes=STEADY),
    Case("precond_kda", changes=STEADY),
    Case("mom", changes=STEADY, every_route={"topk": 4}),
    Case("mom", "routed_only", {"shared_mem": False, "single_kv_proj": True}),
]
