"""Mamba-2. Its tensors have our names already."""

from fla.interop.convert.common import step_size_fields
from fla.interop.convert.conversion import Conversion, SourceOptions
from fla.models.mamba2 import Mamba2ForCausalLM


def describe(source: SourceOptions) -> Conversion:
    source.accept("num_heads", "time_step_rank", "rms_norm")
    source.require_silu("hidden_act")
    same = ("state_size", "expand", "head_dim", "n_groups", "conv_kernel", "use_bias", "use_conv_bias", "chunk_size")
    fields = {
        **{name: getattr(source, name) for name in (*same, "residual_in_fp32", "rescale_prenorm_residual")},
        **step_size_fields(source),
        "norm_eps": source.layer_norm_epsilon,
        "dt_limit": source.time_step_limit,
    }
    return Conversion(Mamba2ForCausalLM, fields, {"embedding": "embeddings"})
