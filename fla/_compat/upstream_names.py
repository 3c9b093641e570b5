"""Where the contents of `fla._compat.upstream` appear, as strings. Standard library only."""


def _flags(names: str) -> str:
    return " ".join(f"IS_{name} is_{name.lower()}" for name in names.split())


_HARDWARE = {
    "devices": "autocast_custom_bwd autocast_custom_fwd device device_name device_platform device_torch_lib "
    + _flags("AMD ARM GATHER_SUPPORTED INTEL NPU NVIDIA"),
    "capabilities": "check_shared_mem get_device_capability get_multiprocessor_count "
    + _flags("INTEL_ALCHEMIST NVIDIA_BLACKWELL NVIDIA_HOPPER NVIDIA_SM100 NVIDIA_SM120 TF32_SUPPORTED TMA_SUPPORTED"),
}

# A module of ours: each file that adds names to it, and so to its aliases, with those names.
ADDED_NAMES = {
    "fla.layers.rwkv6": {"lerp": "DDLerpLinear LerpLinear"},
    "fla.layers.utils": {"padding": "index_put_first_axis unpad_input"},
    "fla.models.utils": {"generation": "FLAUnsupportedCacheGenerationMixin"},
    "fla.modules.feature_map": {
        "feature_maps": """
            GELUFeatureMap LearnableOuterProductFeatureMap LearnablePolySketchNonNegativeFeatureMap SigmoidFeatureMap
            SquaredReLUFeatureMap flatten_diag_outer_product flatten_diag_outer_product_off1
        """
    },
    "fla.modules.l2norm": {"l2norm": "l2norm_bwd l2norm_fwd"},
    "fla.modules.token_shift": {"token_shift": "naive_token_shift token_shift_cp"},
    "fla.ops.abc": {"references.additive": "naive_recurrent_abc"},
    "fla.ops.attn": {"references.softmax": "naive_attn_decoding"},
    "fla.ops.based": {"references.additive": "naive_parallel_based"},
    "fla.ops.delta_rule": {"references.delta": "delta_rule_chunkwise delta_rule_recurrence"},
    "fla.ops.gated_delta_product": {
        "references.delta": "chunk_gated_delta_product_ref naive_recurrent_gated_delta_product"
    },
    "fla.ops.gated_delta_rule": {"references.gates": "naive_gdn_gate"},
    "fla.ops.gdn2": {"references.delta": "naive_recurrent_gdn2_checkpointed"},
    "fla.ops.generalized_delta_rule": {
        "references.delta": "dplr_chunkwise dplr_recurrence iplr_chunkwise iplr_recurrence"
    },
    "fla.ops.gla": {"references.additive": "naive_recurrent_gla"},
    "fla.ops.gsa": {"references.additive": "naive_recurrent_gsa"},
    "fla.ops.hgrn": {"references.additive": "naive_chunk_hgrn naive_recurrent_hgrn"},
    "fla.ops.kda": {
        "references.delta": "naive_chunk_kda naive_recurrent_kda",
        "references.gates": "naive_kda_gate naive_kda_lowerbound_gate",
    },
    "fla.ops.linear_attn": {"references.additive": "naive_chunk_linear_attn naive_recurrent_linear_attn"},
    "fla.ops.log_linear_attn": {"references.additive": "naive_log_linear_attn"},
    "fla.ops.nsa": {"references.softmax": "naive_nsa_compression naive_nsa_selection naive_nsa_topk"},
    "fla.ops.rebased": {"references.additive": "naive_parallel_rebased"},
    "fla.ops.retention": {"references.additive": "naive_retention"},
    "fla.ops.rwkv6": {"references.additive": "naive_recurrent_rwkv6"},
    "fla.ops.rwkv7": {"rwkv7": "naive_gate_output_correction"},
    "fla.ops.simple_gla": {
        "references.additive": "naive_chunk_simple_gla naive_parallel_simple_gla naive_recurrent_simple_gla"
    },
    "fla.ops.titans": {"references.test_time_training": "chunk_titans_linear_ref"},
    "fla.ops.ttt": {"references.test_time_training": "chunk_ttt_linear_ref"},
    "fla.ops.utils": {
        "chunks": """
            chunk_global_cumsum chunk_global_cumsum_scalar chunk_global_cumsum_vector chunk_local_cumsum
            chunk_local_cumsum_scalar chunk_local_cumsum_vector mean_pooling solve_tril
        """,
        "indices": """
            get_max_num_splits prepare_chunk_indices prepare_chunk_offsets prepare_cu_seqlens_from_lens prepare_lens
            prepare_token_indices
        """,
        "numerics": "RCP_LN2 addmm fp32_to_bf16_sr matmul naive_sinkhorn sinkhorn",
        "padding": """
            get_unpad_data index_first_axis index_put_first_axis pack_sequence pad_input unpack_sequence unpad_input
        """,
        "triton_math": "softplus",
    },
    "fla.utils": {
        **_HARDWARE,
        "decorators": "checkpoint contiguous deprecate_kwarg input_guard",
        "testing": "assert_close get_abs_err get_err_ratio",
        "versions": "autotune_cache_kwargs check_pytorch_version",
    },
    "fla.utils.hardware": _HARDWARE,
}
NEEDS_TRITON = ("softplus",)  # left out of star imports, which have to work without it


def added_homes(module: str) -> dict[str, str]:
    """Maps each name that is added to `module` to the file that defines it."""
    files = ADDED_NAMES.get(module, {})
    return {name: f"fla._compat.upstream.{file}" for file, names in files.items() for name in names.split()}
