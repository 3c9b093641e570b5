"""Tiny models that between them reach every branch of the fused step, and the sublayers that must be fused in each."""

from tests.models.case import Case

QWEN_ATTENTION = {
    "attn": {"layers": [1], "num_heads": 4, "num_kv_heads": 2},
    "attn_options": {"qk_norm": True, "qk_norm_kind": "zero_centered", "rotary_dim": 8, "use_output_gate": True},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
WINDOWED = {"num_heads": 2, "num_kv_heads": 1, "qkv_bias": True, "window_size": 3}
ODD_ATTENTION = {
    "qk_norm": True,
    "qk_norm_kind": "all_heads",
    "rope_scaling": YARN,
    "softmax_scale": 0.3,
    "head_dim": 24,
}
EXPERTS = {"num_experts": 16, "top_k": 2, "intermediate_size": 8}
GROUPED = {"scoring": "sigmoid", "num_groups": 3, "top_groups": 2, "correction_bias": True, "routed_scale": 2.5}
ONE = {"num_hidden_layers": 1, "intermediate_size": 40}
UNGATED = {"mlp": {"type": "UngatedMLP", "intermediate_size": 24}}


def case(model_type, variant, fused, **changes):
    return Case(model_type, variant, ONE | changes), set(fused.split())


QWEN = case(
    "gated_deltanet",
    "qwen",
    "GatedDeltaNet Attention GatedMLP",
    **QWEN_ATTENTION,
    num_hidden_layers=2,
    zero_centered_norm=True,
    num_heads=1,
    num_v_heads=2,
    head_dim=16,
    expand_v=1,
)
MAIN = [
    QWEN,
    case("kda", "", "KimiDeltaAttention GatedMLP", head_dim=16),
    case("gla", "", "GatedLinearAttention GatedMLP"),
    case("mamba2", "", "Mamba2", expand=1),
    case("rwkv7", "", "RWKV7Attention RWKV7FeedForward", num_hidden_layers=2),
    case("transformer", "experts", "Attention MoE", moe=EXPERTS | {"shared_size": 16, "shared_gate": True}),
]
OPTIONS = [
    case(
        "gated_deltanet",
        "bare",
        "GatedDeltaNet GatedMLP",
        use_short_conv=False,
        use_gate=False,
        allow_neg_eigval=True,
        head_dim=20,
        multipliers={"embedding": 2.0, "residual": 0.5, "logits": 0.7},
    ),
    case(
        "gated_deltanet",
        "odd-heads",
        "GatedDeltaNet GatedMLP",
        output_gate_activation="sigmoid",
        conv_size=3,
        head_dim=12,
        hidden_size=36,
        layer_overrides={"post_norm": True},
    ),
    case("gated_deltanet", "streams", "GatedDeltaNet GatedMLP", residual_streams={"count": 2, "rank": 3}),
    case("gated_deltanet", "attnres", "GatedDeltaNet GatedMLP", attnres_block_size=2),
    case(
        "gated_deltanet",
        "window",
        "Attention GatedMLP",
        attn={"layers": [0], **WINDOWED},
        attn_options=ODD_ATTENTION,
    ),
    case("kda", "bounded", "KimiDeltaAttention GatedMLP", head_dim=16, num_v_heads=4, lower_bound=-3.0),
    case(
        "gla",
        "grouped",
        "GatedLinearAttention GatedMLP",
        num_kv_heads=1,
        use_short_conv=True,
        clamp_min=-0.04,
        fuse_norm=False,
        elementwise_affine=False,
    ),
    case("mamba2", "groups", "Mamba2", n_groups=2, D_has_hdim=True, use_bias=True, norm_before_gate=True),
    case(
        "mamba2",
        "no-norm",
        "Mamba2 UngatedMLP",
        expand=1,
        rmsnorm=False,
        dt_limit=(0.02, 0.05),
        layer_overrides=UNGATED,
    ),
    case("rwkv7", "wide", "RWKV7Attention RWKV7FeedForward", num_hidden_layers=2, value_dim=128, fuse_norm=False),
    case(
        "transformer",
        "grouped-experts",
        "Attention MoE",
        moe=EXPERTS | GROUPED | {"num_experts": 27, "top_k": 3, "activation": "sqrelu", "shared_size": 8},
    ),
    case("hgrn", "", "GatedMLP"),
]
