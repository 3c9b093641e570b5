"""OLMo Hybrid: Gated DeltaNet blocks with their norms first, and attention blocks with their norms last."""

from fla.interop.convert.common import (
    DECODER_RENAMES,
    attention_heads,
    dense_fields,
    gated_deltanet_options,
    no_rotary_options,
    qk_norm_options,
    rope_settings,
    rotary_options,
)
from fla.interop.convert.conversion import Conversion, Joined, SourceOptions
from fla.models.transformer import TransformerForCausalLM


def describe(source: SourceOptions) -> Conversion:
    source.accept("linear_a_log_min", "linear_a_log_max", "linear_dt_min", "linear_dt_max", "linear_dt_init_floor")
    recurrent, softmax = source.layers_by_kind("layer_types", "linear_attention", "full_attention")
    gated_deltanet = {
        "type": "GatedDeltaNet",
        **gated_deltanet_options(source),
        "allow_neg_eigval": source.linear_allow_neg_eigval,
        "norm_eps": 1e-5,  # whatever `rms_norm_eps` is
    }
    positions = no_rotary_options(source) if rope_settings(source)["rope_theta"] is None else rotary_options(source)
    fields = {
        **dense_fields(source),
        **attention_heads(source),
        "attn_options": [positions | qk_norm_options(source.rms_norm_eps, "all_heads")],
        "layer_overrides": [{"layers": recurrent, "mixer": gated_deltanet}, {"layers": softmax, "post_norm": True}],
    }
    renames = {
        "attention_layer_norm": "input_layernorm",
        "feedforward_layer_norm": "post_attention_layernorm",
        rf"(layers\.({'|'.join(map(str, softmax))}))\.post_attention_layernorm": r"\1.attn_norm",
        "post_feedforward_layernorm": "mlp_norm",
    }
    convolutions = ("q_conv1d", "k_conv1d", "v_conv1d")
    # transformers saves its one convolution under these three names, but in equal thirds, whatever q, k and v need.
    joined, cut_in_files = {"conv1d": Joined(convolutions)}, {"conv1d": convolutions}
    return Conversion(TransformerForCausalLM, fields, renames | DECODER_RENAMES, joined, cut_in_files)
