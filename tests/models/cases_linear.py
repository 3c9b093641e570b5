from tests.models.case import Case

CONV = {"use_short_conv": True}
GROUPED = {"num_heads": 4, "num_kv_heads": 2}
# A first token's output is q.k times v, so near q.k = 0 a norm with a tiny epsilon magnifies rounding without bound.
STEADY = {"norm_eps": 1e-3}
# The default ridge magnifies rounding up to 51 times, and needs three times the steps. The goldens have it.
RIDGE = {"ridge_ratio": 0.2, "num_iter": 10, **STEADY}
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
    Case("iso_kdn", changes=STEADY),
    Case("iso_kdn", "grouped", {"num_v_heads": 4, "use_short_conv": False, "info_scale": 4.0, **STEADY}),
    # With the default bound these slots forget at once, so every token is a first one for the second memory's norm of
    # its query. Then even in float64, rounding around the linear layers alone moves the gradients by 7 to 16%.
    Case("gsa2", changes=STEADY, half_changes={"oja_lower_bound": 0.2}),
    Case("gsa2", "slot", {"level2_axis": "slot", "num_v_heads": 4, "oja_out_act": "softmax", **STEADY}),
    Case("gka", changes=RIDGE),
    Case("gka", "grouped", {"use_v_conv": False, "use_forgetting_gate": False, "use_gate": False} | GROUPED | RIDGE),
    Case("comba", changes=STEADY),
    Case("precond_gated_deltanet", changes=STEADY),
    Case("precond_kda", changes=STEADY),
    Case("mom", changes=STEADY, every_route={"topk": 4}),
    Case("mom", "routed_only", {"shared_mem": False, "single_kv_proj": True}),
]
