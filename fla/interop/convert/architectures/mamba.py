"""Mamba. Its tensors have our names already."""

from fla.interop.convert.common import step_size_fields
from fla.interop.convert.conversion import Conversion, SourceOptions
from fla.models.mamba import MambaForCausalLM


def describe(source: SourceOptions) -> Conversion:
    source.accept("use_mambapy", "use_associative_scan")
    source.require_silu("hidden_act")
    same = ("state_size", "expand", "intermediate_size", "conv_kernel", "use_bias", "use_conv_bias")
    fields = {
        **{name: getattr(source, name) for name in (*same, "residual_in_fp32", "rescale_prenorm_residual")},
        **step_size_fields(source),
        "norm_eps": source.layer_norm_epsilon,
        "dt_rank": source.time_step_rank,
        "dt_scale": source.time_step_scale,
        "dt_init_scheme": source.time_step_init_scheme,
    }
    return Conversion(MambaForCausalLM, fields, {"embedding": "embeddings"})
