"""Kimi Linear: KDA, latent attention without positions, and experts with a sigmoid router."""

from fla.interop.convert.common import DECODER_RENAMES, EXPERT_RENAMES, dense_fields, sigmoid_experts
from fla.interop.convert.conversion import Conversion, Joined, SourceOptions
from fla.models.kda import KDAForCausalLM


def describe(source: SourceOptions) -> Conversion:
    source.accept("pretraining_tp", "head_dim", "qk_head_dim")
    if source.num_key_value_heads != source.num_attention_heads:
        raise source.refusal("num_key_value_heads")
    _, softmax = source.layers_by_kind("layer_types", "linear_attention", "full_attention")
    sparse, _ = source.layers_by_kind("mlp_layer_types", "sparse", "dense")
    latent_attention = {
        "type": "MultiheadLatentAttention",
        "num_heads": source.num_attention_heads,
        "q_lora_rank": source.q_lora_rank,
        "kv_lora_rank": source.kv_lora_rank,
        "qk_rope_head_dim": source.qk_rope_head_dim,
        "qk_nope_head_dim": source.qk_nope_head_dim,
        "qk_head_dim": None,
        "v_head_dim": source.v_head_dim,
        "use_rope": False,
        "latent_norm_eps": 1e-6,  # whatever `rms_norm_eps` is
    }
    shared_size = source.n_shared_experts * source.moe_intermediate_size
    fields = {
        **dense_fields(source),
        "num_heads": source.linear_num_heads,
        "head_dim": source.linear_head_dim,
        "conv_size": source.linear_conv_kernel_dim,
        "output_gate_bias": False,
        "layer_overrides": [{"layers": softmax, "mixer": latent_attention}],
        "moe": sigmoid_experts(source, sparse, source.num_local_experts, shared_size=shared_size),
    }
    renames = {
        r"forget_gate\.(\w+)": r"\1",
        r"([fgq])_a_proj": r"\1_proj.0",
        r"([fg])_b_proj": r"\1_proj.1",
        r"(q|kv)_a_layernorm": r"\1_proj.1",
        r"(q|kv)_b_proj": r"\1_proj.2",
        "block_sparse_moe": "mlp",
        "w1": "gate_proj",
        "w3": "up_proj",
        "w2": "down_proj",
    }
    joined = {
        "conv1d": Joined(("q_conv1d", "k_conv1d", "v_conv1d")),
        "kv_a_proj_with_mqa": Joined(("kv_proj.0", "k_rope")),
    }
    return Conversion(KDAForCausalLM, fields, renames | DECODER_RENAMES | EXPERT_RENAMES, joined)
