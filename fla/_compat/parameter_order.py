"""The order in which upstream FLA takes parameters by position, for each class of `fla.models` where it matters."""

_CACHE_FIRST = "input_ids attention_mask past_key_values inputs_embeds"

# The first parameters of a config's constructor. Its other fields follow.
CONFIG_FIELDS = {
    "ABCConfig": """
        hidden_size gate_low_rank_dim clamp_min clamp_max hidden_ratio intermediate_size num_hidden_layers num_heads
        num_slots use_short_conv conv_size exapnd_k exapnd_v hidden_act max_position_embeddings elementwise_affine
        norm_eps use_rope attn use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range
        fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """,
    "BitNetConfig": """
        hidden_size num_hidden_layers num_heads num_kv_heads window_size rope_theta max_position_embeddings hidden_ratio
        intermediate_size hidden_act initializer_range elementwise_affine norm_eps use_cache pad_token_id bos_token_id
        eos_token_id tie_word_embeddings fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp
        vocab_size attnres_block_size
    """,
    "CATConfig": """
        hidden_size num_hidden_layers num_heads num_kv_heads max_chunk_size dim_fx compressor_hidden_size
        compressor_num_layers compressor_num_heads qkv_bias qk_norm rope_theta max_position_embeddings
        pad_to_multiple_of hidden_ratio intermediate_size hidden_act initializer_range elementwise_affine norm_eps
        use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings fuse_norm fuse_swiglu fuse_cross_entropy
        fuse_linear_cross_entropy train_chunk_size_schedule min_train_chunk_size vocab_size
    """,
    "CombaConfig": """
        attn_mode hidden_size conv_size head_dim num_heads num_v_heads expand_v use_output_gate use_short_conv
        use_output_correction use_inner_decay correction_factor max_position_embeddings hidden_ratio intermediate_size
        hidden_act num_hidden_layers norm_eps attn use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings
        initializer_range fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size
        attnres_block_size
    """,
    "CyclicFlowAttentionConfig": """
        attn_mode hidden_size expand_k expand_v use_short_conv conv_size conv_bias head_dim num_heads num_slots
        checkpoint_level max_position_embeddings hidden_ratio intermediate_size hidden_act num_hidden_layers norm_eps
        use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm fuse_swiglu
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size
    """,
    "DeltaFormerConfig": """
        hidden_size hidden_ratio intermediate_size num_hidden_layers num_heads num_kv_heads attn_mode hidden_act
        max_position_embeddings elementwise_affine norm_eps qkv_bias qk_norm rope_theta rope_max_position_embeddings
        attn use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm
        fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size output_attentions
        output_hidden_states attnres_block_size
    """,
    "DeltaNetConfig": """
        attn_mode hidden_size expand_k expand_v use_gate use_short_conv allow_neg_eigval conv_size use_beta
        use_output_norm num_heads qk_norm qk_activation max_position_embeddings hidden_ratio intermediate_size
        hidden_act num_hidden_layers norm_eps attn use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings
        initializer_range fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size
        attnres_block_size
    """,
    "ForgettingTransformerConfig": """
        hidden_size num_hidden_layers num_heads num_kv_heads qkv_bias qk_norm window_size use_output_gate hidden_ratio
        intermediate_size hidden_act initializer_range elementwise_affine norm_eps use_cache pad_token_id bos_token_id
        eos_token_id tie_word_embeddings fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp
        vocab_size attnres_block_size
    """,
    "GKAConfig": """
        attn_mode hidden_size expand_v head_dim num_heads num_v_heads num_kv_heads use_beta_gate use_alpha_connection
        use_v_conv use_forgetting_gate use_forgetting_gate_kk gla_rescale ridge_ratio num_iter use_gate conv_size
        max_position_embeddings hidden_ratio intermediate_size hidden_act num_hidden_layers norm_eps attn use_cache
        pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm fuse_swiglu
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """,
    "GLAConfig": """
        hidden_size expand_k expand_v hidden_ratio intermediate_size num_hidden_layers num_heads num_kv_heads
        feature_map attn_mode use_short_conv conv_size use_output_gate clamp_min hidden_act max_position_embeddings
        elementwise_affine norm_eps use_gk use_gv attn use_cache pad_token_id bos_token_id eos_token_id
        tie_word_embeddings initializer_range fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy
        use_l2warp vocab_size attnres_block_size
    """,
    "GSA2Config": """
        attn_mode hidden_size expand_v head_dim num_heads num_v_heads num_slots level2_axis w_rank use_slot_proj w_scale
        w_clip use_w_l2norm w_l2norm_eps use_short_conv use_w_conv conv_size conv_bias oja_out_act oja_scale gdn_scale
        use_oja_q_l2norm use_oja_k_l2norm use_gdn_qk_l2norm_in_kernel oja_lower_bound max_position_embeddings
        hidden_ratio intermediate_size hidden_act num_hidden_layers norm_eps attn use_cache pad_token_id bos_token_id
        eos_token_id tie_word_embeddings initializer_range fuse_norm fuse_swiglu fuse_cross_entropy
        fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """,
    "GSAConfig": """
        hidden_size gate_logit_normalizer clamp_min clamp_max hidden_ratio intermediate_size num_hidden_layers num_heads
        num_kv_heads num_slots use_short_conv conv_size exapnd_k exapnd_v feature_map use_output_gate use_norm
        max_position_embeddings hidden_act elementwise_affine norm_eps attn use_cache pad_token_id bos_token_id
        eos_token_id initializer_range tie_word_embeddings fuse_norm fuse_swiglu fuse_cross_entropy
        fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """,
    "GatedDeltaNetConfig": """
        attn_mode hidden_size expand_v use_gate use_short_conv allow_neg_eigval conv_size head_dim num_heads num_v_heads
        max_position_embeddings hidden_ratio intermediate_size hidden_act num_hidden_layers norm_eps attn use_cache
        pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm fuse_swiglu
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size output_gate_activation
    """,
    "GatedDeltaProductConfig": """
        attn_mode conv_size head_dim num_heads hidden_size expand_v use_output_gate use_short_conv
        max_position_embeddings hidden_ratio intermediate_size hidden_act num_hidden_layers norm_eps attn use_cache
        pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm fuse_swiglu
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size use_forget_gate allow_neg_eigval
        num_householder attnres_block_size
    """,
    "HGRN2Config": """
        hidden_size num_hidden_layers attn_mode num_heads expand_ratio use_short_conv conv_size use_lower_bound
        hidden_ratio intermediate_size hidden_act max_position_embeddings elementwise_affine norm_eps attn use_cache
        pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm fuse_swiglu
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """,
    "HGRNConfig": """
        attn_mode hidden_size num_hidden_layers expand_ratio use_short_conv conv_size use_lower_bound
        max_position_embeddings hidden_ratio intermediate_size hidden_act elementwise_affine norm_eps attn use_cache
        pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm fuse_swiglu
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """,
    "IsoKDNConfig": """
        attn_mode hidden_size expand_v use_short_conv conv_size omega_min r_min info_scale head_dim num_heads
        num_v_heads max_position_embeddings hidden_ratio intermediate_size hidden_act num_hidden_layers norm_eps attn
        use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm fuse_swiglu
        fuse_cross_entropy use_l2warp vocab_size attnres_block_size
    """,
    "KDAConfig": """
        attn_mode hidden_size expand_v use_short_conv allow_neg_eigval safe_gate lower_bound conv_size head_dim
        num_heads num_v_heads max_position_embeddings hidden_ratio intermediate_size hidden_act num_hidden_layers
        norm_eps attn use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm
        fuse_swiglu fuse_cross_entropy use_l2warp vocab_size attnres_block_size
    """,
    "LightNetConfig": """
        hidden_size num_hidden_layers attn_mode num_heads expand_ratio use_short_conv conv_size hidden_ratio
        intermediate_size hidden_act max_position_embeddings gate_low_rank_dim elementwise_affine norm_eps attn
        use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm fuse_swiglu
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """,
    "LinearAttentionConfig": """
        attn_mode hidden_size expand_k expand_v hidden_ratio intermediate_size num_hidden_layers num_heads num_kv_heads
        feature_map tie_feature_map_qk norm_q norm_k norm_feature_map hidden_act max_position_embeddings
        elementwise_affine norm_eps attn use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings
        initializer_range fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size
        attnres_block_size
    """,
    "LogLinearMamba2Config": "residual_in_fp32 chunk_size attnres_block_size",
    "MLAConfig": """
        hidden_size num_hidden_layers num_heads q_lora_rank qk_rope_head_dim kv_lora_rank v_head_dim qk_nope_head_dim
        qk_head_dim window_size rope_theta max_position_embeddings rope_scaling hidden_ratio intermediate_size
        hidden_act initializer_range elementwise_affine norm_eps use_cache pad_token_id bos_token_id eos_token_id
        tie_word_embeddings fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size
        attnres_block_size
    """,
    "Mamba2Config": """
        head_dim vocab_size hidden_size state_size num_hidden_layers norm_eps pad_token_id bos_token_id eos_token_id
        expand conv_kernel n_groups use_bias use_conv_bias conv_init A_init_range D_has_hdim hidden_act
        initializer_range residual_in_fp32 dt_min dt_max dt_init_floor dt_limit rescale_prenorm_residual use_cache
        rmsnorm norm_before_gate chunk_size fuse_norm fuse_cross_entropy fuse_linear_cross_entropy use_l2warp
        tie_word_embeddings
    """,
    "Mamba3Config": """
        head_dim vocab_size hidden_size state_size num_hidden_layers norm_eps pad_token_id bos_token_id eos_token_id
        expand n_groups use_bias rope_fraction A_floor is_outproj_norm is_mimo mimo_rank hidden_act initializer_range
        residual_in_fp32 dt_min dt_max dt_init_floor rescale_prenorm_residual use_cache chunk_size fuse_norm
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp tie_word_embeddings
    """,
    "MambaConfig": """
        vocab_size hidden_size state_size num_hidden_layers norm_eps pad_token_id bos_token_id eos_token_id expand
        conv_kernel use_bias use_conv_bias hidden_act initializer_range residual_in_fp32 dt_rank dt_scale dt_min dt_max
        dt_init_scheme dt_init_floor rescale_prenorm_residual use_cache fuse_norm fuse_cross_entropy
        fuse_linear_cross_entropy use_l2warp tie_word_embeddings
    """,
    "MemoryAttnConfig": """
        hidden_size num_hidden_layers num_heads num_kv_heads qkv_bias qk_norm window_size rope_theta
        max_position_embeddings hidden_ratio intermediate_size hidden_act initializer_range elementwise_affine norm_eps
        use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings fuse_norm fuse_swiglu fuse_cross_entropy
        fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """,
    "MesaNetConfig": """
        attn_mode hidden_size use_output_gate use_short_conv conv_size num_heads head_dim lambda_lower_bound
        max_position_embeddings hidden_ratio intermediate_size hidden_act num_hidden_layers norm_eps attn use_cache
        pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm fuse_swiglu
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size max_cg_step_training max_cg_step_decoding
        attnres_block_size
    """,
    "MoBAConfig": """
        hidden_size num_hidden_layers num_heads num_kv_heads qkv_bias qk_norm window_size rope_theta
        max_position_embeddings moba_chunk_size moba_topk use_output_gate use_flash_moba hidden_ratio intermediate_size
        hidden_act initializer_range elementwise_affine norm_eps use_cache pad_token_id bos_token_id eos_token_id
        tie_word_embeddings fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size
        attnres_block_size
    """,
    "MomConfig": """
        attn_mode hidden_size conv_size num_heads head_dim expand_v use_output_gate use_short_conv
        max_position_embeddings hidden_ratio intermediate_size hidden_act num_hidden_layers norm_eps attn use_cache
        pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range num_memories topk capacity
        use_layer_wise_balance aux_loss_scale shared_mem single_kv_proj mom_backend fuse_norm fuse_swiglu
        fuse_cross_entropy vocab_size attnres_block_size
    """,
    "NSAConfig": """
        hidden_size num_hidden_layers num_heads num_kv_heads head_dim qkv_bias block_size block_counts window_size
        rope_theta max_position_embeddings hidden_ratio intermediate_size hidden_act initializer_range
        elementwise_affine norm_eps use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings fuse_norm
        fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """,
    "PaTHAttentionConfig": """
        hidden_size num_hidden_layers num_heads num_kv_heads hidden_ratio intermediate_size hidden_act initializer_range
        elementwise_affine norm_eps use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings fuse_norm
        fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size use_forget_gate use_w_shortconv
        use_low_rank_w attnres_block_size
    """,
    "ParallaxConfig": """
        hidden_size num_hidden_layers num_heads num_kv_heads qkv_bias qk_norm window_size rope_theta
        max_position_embeddings hidden_ratio intermediate_size hidden_act initializer_range norm_eps use_cache
        pad_token_id bos_token_id eos_token_id tie_word_embeddings fuse_norm fuse_swiglu fuse_cross_entropy
        fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """,
    "PrecondGatedDeltaNetConfig": """
        attn_mode hidden_size expand_v use_gate use_short_conv allow_neg_eigval conv_size head_dim num_heads num_v_heads
        max_position_embeddings hidden_ratio intermediate_size hidden_act num_hidden_layers norm_eps attn use_cache
        pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm fuse_swiglu
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size squash_x squash_eps log_atk_scale_init
        a_log_init_lower
    """,
    "PrecondKDAConfig": """
        attn_mode hidden_size expand_v use_short_conv allow_neg_eigval safe_gate lower_bound conv_size head_dim
        num_heads num_v_heads max_position_embeddings hidden_ratio intermediate_size hidden_act num_hidden_layers
        norm_eps attn use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm
        fuse_swiglu fuse_cross_entropy use_l2warp vocab_size squash_x squash_eps log_atk_scale_init a_log_init_lower
    """,
    "RWKV6Config": """
        attn_mode hidden_size expand_k expand_v hidden_ratio intermediate_size num_hidden_layers num_heads
        proj_low_rank_dim gate_low_rank_dim hidden_act max_position_embeddings norm_first norm_bias norm_eps attn
        use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size
    """,
    "RWKV7Config": """
        attn_mode hidden_size hidden_ratio intermediate_size num_hidden_layers head_dim num_heads decay_low_rank_dim
        gate_low_rank_dim a_low_rank_dim v_low_rank_dim hidden_act max_position_embeddings norm_first norm_bias norm_eps
        attn use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size value_dim
    """,
    "RavenConfig": """
        hidden_size gate_logit_normalizer hidden_ratio intermediate_size num_hidden_layers num_heads num_kv_heads
        num_slots expand_k expand_v feature_map use_output_gate max_position_embeddings hidden_act decay_type topk
        bias_rmm add_gumbel_noise router_score router_type use_rope rope_theta elementwise_affine norm_eps attn
        use_cache pad_token_id bos_token_id eos_token_id initializer_range tie_word_embeddings fuse_norm fuse_swiglu
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """,
    "RetNetConfig": """
        attn_mode hidden_size expand_k expand_v hidden_ratio intermediate_size num_hidden_layers num_heads num_kv_heads
        feature_map hidden_act use_short_conv conv_size use_output_gate max_position_embeddings elementwise_affine
        norm_eps attn use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm
        fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """,
    "RodimusConfig": """
        block_type hidden_size num_hidden_layers attn_mode residual_in_fp32 block_residual_in_fp32 expand_ratio
        input_gate_low_rank use_short_conv conv_size hidden_ratio intermediate_size hidden_act max_position_embeddings
        norm_eps k_norm_eps attn ska_attn use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings
        initializer_range fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size
    """,
    "SambaConfig": """
        hidden_size state_size num_hidden_layers norm_eps pad_token_id bos_token_id eos_token_id expand conv_kernel
        use_bias use_conv_bias hidden_act initializer_range residual_in_fp32 time_step_rank time_step_scale
        time_step_min time_step_max time_step_init_scheme time_step_floor max_position_embeddings attn hidden_ratio
        rescale_prenorm_residual use_cache fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp
        vocab_size tie_word_embeddings attnres_block_size
    """,
    "StickBreakingAttentionConfig": """
        hidden_size num_hidden_layers num_heads num_kv_heads qkv_bias qk_norm attend_current hidden_ratio
        intermediate_size hidden_act initializer_range norm_eps use_cache pad_token_id bos_token_id eos_token_id
        tie_word_embeddings fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size
    """,
    "TransformerConfig": """
        hidden_size num_hidden_layers num_heads num_kv_heads qkv_bias qk_norm window_size rope_theta
        max_position_embeddings hidden_ratio intermediate_size hidden_act initializer_range elementwise_affine norm_eps
        use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings fuse_norm fuse_swiglu fuse_cross_entropy
        fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """,
    "WallTransformerConfig": """
        hidden_size num_hidden_layers num_heads num_kv_heads qkv_bias qk_norm window_size use_output_gate
        use_scalar_gate gate_init_bias hidden_ratio intermediate_size hidden_act initializer_range elementwise_affine
        norm_eps use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings fuse_norm fuse_swiglu
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """,
    "YOCOConfig": """
        hidden_size num_self_decoder_layers self_decoder_attn cross_decoder_attn max_position_embeddings hidden_ratio
        intermediate_size hidden_act num_hidden_layers norm_eps use_cache pad_token_id bos_token_id eos_token_id
        tie_word_embeddings initializer_range fuse_norm fuse_swiglu fuse_cross_entropy use_l2warp vocab_size
        attnres_block_size
    """,
}

# The first parameters of `forward`, in the notation of `signatures.reordered`.
FORWARD_PARAMETERS = {
    "BitNetForCausalLM": _CACHE_FIRST,
    "BitNetModel": _CACHE_FIRST,
    "CATForCausalLM": """
        input_ids attention_mask past_key_values inputs_embeds labels use_cache output_attentions output_hidden_states
        return_dict logits_to_keep chunk_size
    """,
    "CATModel": """
        input_ids attention_mask inputs_embeds past_key_values use_cache output_attentions output_hidden_states
        return_dict chunk_size
    """,
    "DeltaFormerForCausalLM": """
        input_ids attention_mask inputs_embeds past_key_values use_cache output_attentions output_hidden_states
        return_dict labels
    """,
    "ForgettingTransformerForCausalLM": _CACHE_FIRST,
    "ForgettingTransformerModel": _CACHE_FIRST,
    "MemoryAttnForCausalLM": _CACHE_FIRST,
    "MemoryAttnModel": _CACHE_FIRST,
    "MomForCausalLM": """
        input_ids attention_mask inputs_embeds past_key_values labels use_cache output_attentions output_hidden_states
        return_dict num_logits_to_keep=0 num_items_in_batch logits_to_keep=None
    """,
    "PaTHAttentionForCausalLM": _CACHE_FIRST,
    "PaTHAttentionModel": _CACHE_FIRST,
    "ParallaxForCausalLM": _CACHE_FIRST,
    "ParallaxModel": _CACHE_FIRST,
    "RWKV7ForCausalLM": "input_ids attention_mask inputs_embeds past_key_values labels shift_labels",
    "RWKVModel": """
        input_ids attention_mask inputs_embeds past_key_values use_cache output_attentions output_hidden_states
        return_dict cu_seqlens
    """,
    "StickBreakingAttentionForCausalLM": """
        input_ids attention_mask past_key_values inputs_embeds labels use_cache output_attentions output_hidden_states
        return_dict logits_to_keep cu_seqlens
    """,
    "StickBreakingAttentionModel": _CACHE_FIRST,
    "TransformerForCausalLM": _CACHE_FIRST,
    "TransformerModel": _CACHE_FIRST,
    "WallTransformerForCausalLM": _CACHE_FIRST,
    "WallTransformerModel": _CACHE_FIRST,
    "YOCOForCausalLM": """
        input_ids attention_mask inputs_embeds past_key_values labels use_cache output_attentions output_hidden_states
        return_dict logits_to_keep skip_cross_decoder=False
    """,
    "YOCOModel": """
        input_ids attention_mask inputs_embeds past_key_values use_cache output_attentions output_hidden_states
        return_dict skip_cross_decoder=False
    """,
}


def listed_order(table: dict[str, str], cls: type) -> str | None:
    """Returns the entry of `cls` in `table`. A user's class of the same name has none."""
    return table.get(cls.__name__) if cls.__module__.startswith("fla.models.") else None
