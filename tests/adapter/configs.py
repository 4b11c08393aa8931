"""Models for dummy loading: real widths, and few layers."""

# DeepSeek V4.1 Flash, with the experts that one of four ranks holds. DSpark adds three layers.
DEEPSEEK_V41 = {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "dtype": "bfloat16",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
    "quantization_config": {
        "quant_method": "fp8",
        "expert_dtype": "fp4",
        "activation_scheme": "dynamic",
        "weight_block_size": [32, 32],
        "scale_fmt": "ue8m0",
    },
    "text_config": {
        "model_type": "deepseek_v41_text",
        "num_hidden_layers": 6,
        "hidden_size": 5120,
        "vocab_size": 129280,
        "rms_norm_eps": 1e-20,
        "tie_word_embeddings": False,
        "engram_layer_ids": [],
        # Experts
        "n_routed_experts": 384,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 576,
        "hidden_act": "silu",
        "swiglu_limit": 10.0,
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
        # Attention
        "num_attention_heads": 64,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 1280,
        "o_lora_rank": 1024,
        "o_groups": 8,
        "attention_bias": False,
        "sliding_window": 128,
        "compress_ratios": [0, 0, 2, 2, 1, 1, 0, 0, 0],
        "kv_source_layer_ids": [2, 4],
        "index_source_layer_ids": [2, 4],
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 512,
        "candidate_source_layer_id": 4,
        "candidate_topk_blocks": 2048,
        "candidate_block_size": 8,
        # Positions
        "max_position_embeddings": 1 << 20,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 16,
            "beta_fast": 32,
            "beta_slow": 1,
            "original_max_position_embeddings": 1 << 16,
        },
        # Hyper-connections
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
        # The draft
        "num_nextn_predict_layers": 3,
        "dspark_n_routed_experts": 128,
        "dspark_num_experts_per_tok": 3,
        "dspark_block_size": 5,
        "dspark_noise_token_id": 128799,
        "dspark_target_layer_ids": [3, 4, 5],
        "dspark_markov_rank": 256,
    },
}

# gpt-oss-20b. All that is not named here is transformers' default.
GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "quantization_config": {"quant_method": "mxfp4"},
    "num_hidden_layers": 4,
    "swiglu_limit": 7.0,
    "num_local_experts": 32,
}

SMALL_GPT_OSS = GPT_OSS | {
    "num_hidden_layers": 2,
    "num_local_experts": 8,
    "hidden_size": 256,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
}
