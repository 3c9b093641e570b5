"""Each model type with the head sizes of its default config, but two layers and a few heads."""

import fla
from fla._catalog import MODEL_TYPES

VOCABULARY = 512
FOUR_HEADS = {"hidden_size": 256, "num_heads": 4}
# Where a head's size follows from the hidden size, the two shrink together.
SIZES = {
    **{key: {"hidden_size": 1024, "num_heads": 2} for key in ["abc", "gla", "gsa", "linear_attn", "raven", "rwkv6"]},
    **{key: {"hidden_size": 512} for key in ["hgrn", "hgrn2", "lightnet"]},
    **{key: {"hidden_size": 128} for key in ["log_linear_mamba2", "mamba", "mamba2", "mamba3"]},
    "cat": FOUR_HEADS | {"compressor_hidden_size": 128, "compressor_num_heads": 2},
    "delta_net": {"hidden_size": 512, "num_heads": 4},
    "deltaformer": {"hidden_size": 512, "num_heads": 2},
    "nsa": {"hidden_size": 256, "num_heads": 16, "num_kv_heads": 1},
    "raven": {"hidden_size": 1024, "num_heads": 2, "add_gumbel_noise": False},
    "retnet": {"hidden_size": 512, "num_heads": 2},
    "rodimus": {"hidden_size": 256, "ska_attn": {"num_heads": 2}},
    "rwkv7": {"hidden_size": 256},
    "samba": {"hidden_size": 256, "attn": {"layers": [1], "num_heads": 2, "window_size": 2048}},
    "yoco": {
        "hidden_size": 256,
        "self_decoder_attn": {"type": "gated_deltanet", "num_heads": 4},
        "cross_decoder_attn": {"num_heads": 4},
    },
}


def build_model(model_type):
    stem = MODEL_TYPES[model_type][1]
    sizes = SIZES.get(model_type, FOUR_HEADS)
    config = getattr(fla.models, f"{stem}Config")(num_hidden_layers=2, vocab_size=VOCABULARY, **sizes)
    return getattr(fla.models, f"{stem}ForCausalLM")(config)
