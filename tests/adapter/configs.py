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

# The rest have only what their expert blocks read. Sizes are the real models'.
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_MX_GROUPS = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
_QUARK_MX = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
_NOT_ROUTED = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", "re:.*gate$"]


def _compressed_tensors(inputs=None):
    weights = _MX_GROUPS | {"symmetric": True, "dynamic": False, "scale_dtype": "torch.uint8"}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": "mxfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": _NOT_ROUTED,
    }


def _quark(inputs=None):
    scheme = {"weight": _QUARK_MX | {"is_dynamic": False}, "input_tensors": inputs}
    return {
        "quant_method": "quark",
        "global_quant_config": scheme | {"output_tensors": None, "bias": None},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": _NOT_ROUTED,
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
    }


QUANTIZATION = {
    "mxfp4": {"quant_method": "mxfp4"},
    "compressed-tensors": _compressed_tensors(),
    "compressed-tensors-a8": _compressed_tensors(_MX_GROUPS | {"num_bits": 8, "dynamic": True}),
    "compressed-tensors-a4": _compressed_tensors(_MX_GROUPS | {"dynamic": True}),
    "inc": {
        "quant_method": "auto-round",
        "packing_format": "auto_round:llm_compressor",
        "data_type": "mx_fp",
        "bits": 4,
        "act_bits": 4,
        "group_size": 32,
        "sym": True,
        "extra_config": {"model.layers.0.mlp.gate": {"bits": 16, "act_bits": 16}},
    },
    "quark": _quark(),
    "quark-a8": _quark(
        {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False, "symmetric": True}
    ),
    "quark-a4": _quark(_QUARK_MX | {"is_dynamic": True}),
    "fp8": _FP8 | {"ignored_layers": ["model.layers.0.mlp.gate"]},
    "humming": {"quant_method": "humming", "dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
}


def quantized(config, name):
    return config | {"quantization_config": QUANTIZATION[name]}


def changed(config, **values):
    """With other values for its language model."""
    if "text_config" in config:
        return config | {"text_config": config["text_config"] | values}
    return config | values


DEEPSEEK_V4_PRO = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "quantization_config": _FP8 | {"fmt": "e4m3", "scale_fmt": "ue8m0"},
    "expert_dtype": "fp4",
    "hidden_size": 7168,
    "moe_intermediate_size": 3072,
    "n_routed_experts": 384,
    "num_experts_per_tok": 6,
    "hidden_act": "silu",
    "swiglu_limit": 10.0,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}

KIMI_K3 = {
    "architectures": ["KimiK3ForConditionalGeneration"],
    "model_type": "kimi_k3",
    "text_config": {
        "model_type": "kimi_linear",
        "quantization_config": QUANTIZATION["compressed-tensors"],
        "hidden_size": 7168,
        "routed_expert_hidden_size": 3584,
        "latent_moe_use_norm": True,
        "moe_intermediate_size": 3072,
        "num_experts": 896,
        "num_experts_per_token": 16,
        "num_shared_experts": 2,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
    },
}

MIMO = {
    "architectures": ["MiMoV2ForCausalLM"],
    "model_type": "mimo_v2_flash",
    "quantization_config": _FP8 | {"fmt": "e4m3", "store_dtype": "mxfp4"},
    "hidden_size": 4096,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "hidden_act": "silu",
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
}

# These two are bf16.
MINIMAX_M3 = {
    "architectures": ["MiniMaxM3SparseForCausalLM"],
    "model_type": "minimax_m3_vl_text",
    "hidden_size": 6144,
    "intermediate_size": 3072,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "hidden_act": "swigluoai",
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}

QWEN3 = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "hidden_act": "silu",
    "norm_topk_prob": True,
}
