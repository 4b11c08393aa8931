"""Small checkpoints in real formats: a config.json, and the experts in safetensors."""

import json
from itertools import chain
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from dsv41_moe.adapter.checkpoints import by_expert
from dsv41_moe.adapter.engine import Weights
from tests import oracle
from tests.adapter.configs import QUANTIZATION, quantized

_COMMON = {
    "dtype": "bfloat16",
    "num_hidden_layers": 1,
    "hidden_size": 128,
    "vocab_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "hidden_act": "silu",
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_PROJECTIONS, _NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


def _compressed(*ignored, name="compressed-tensors"):
    return QUANTIZATION[name] | {"ignore": ["re:.*lm_head", "re:.*self_attn.*", *ignored]}


class Model(NamedTuple):
    config: dict
    sizes: tuple[int, int, int]
    """Experts, and their hidden and intermediate sizes."""
    prefix: str
    projections: tuple[str, str, str] = _PROJECTIONS
    names: tuple[str, str] = ("weight_packed", "weight_scale")
    dtypes: tuple[torch.dtype, torch.dtype] = (torch.uint8, torch.uint8)
    activation: tuple = oracle.SWIGLU
    routed_scale: float = 1.0

    def tensors(self, seed=0):
        return oracle.checkpoint(*self.sizes, seed=seed)

    def named(self, tensors, layer=0):
        prefix = self.prefix.replace(".0.", f".{layer}.")
        for name, tensor in by_expert(Weights(**tensors), prefix, self.projections):
            stem, kind = name.rsplit(".", 1)
            is_scale = kind != "weight"
            yield f"{stem}.{self.names[is_scale]}", tensor.clone().view(self.dtypes[is_scale])

    def write(self, folder, *layers):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        named = (self.named(tensors, layer) for layer, tensors in enumerate(layers))
        save_file(dict(chain.from_iterable(named)), folder / "model.safetensors")
        return folder


_V4_PRO = _COMMON | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "expert_dtype": "fp4",
    "quantization_config": _FP8 | {"fmt": "e4m3", "scale_fmt": "ue8m0"},
    "n_routed_experts": 384,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 128,
    "num_hash_layers": 0,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "swiglu_limit": 10.0,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_lora_rank": 128,
    "o_groups": 2,
    "compress_ratios": [0],
    "compress_rope_theta": 160000,
    "index_head_dim": 128,
    "index_n_heads": 2,
    "index_topk": 64,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 2,
        "beta_fast": 32,
        "beta_slow": 1,
        "original_max_position_embeddings": 128,
    },
    "sliding_window": 128,
    "num_nextn_predict_layers": 0,
}
_KIMI_TEXT = _COMMON | {
    "model_type": "kimi_linear",
    "quantization_config": _compressed("re:.*shared_experts.*", "re:.*routed_expert_.*"),
    "num_experts": 896,
    "num_shared_experts": 2,
    "num_experts_per_token": 16,
    "routed_expert_hidden_size": 64,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 2.0,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
    "mla_use_nope": True,
    "linear_attn_config": {"kda_layers": [], "full_attn_layers": [1]},
}
_KIMI_K3 = {
    "architectures": ["KimiK3ForConditionalGeneration"],
    "model_type": "kimi_k3",
    "dtype": "bfloat16",
    "language_model_only": True,
    "text_config": _KIMI_TEXT,
}
_MIMO = _COMMON | {
    "architectures": ["MiMoV2ForCausalLM"],
    "model_type": "mimo_v2",
    "quantization_config": _FP8 | {"store_dtype": "mxfp4"},
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 32,
    "moe_layer_freq": [1],
    "n_group": 1,
    "topk_group": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "hybrid_layer_pattern": [0],
    "head_dim": 128,
    "v_head_dim": 128,
    "swa_head_dim": 128,
    "swa_v_head_dim": 128,
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 2,
    "sliding_window_size": 128,
    "layernorm_epsilon": 1e-5,
    "attention_bias": False,
}
_QWEN = _COMMON | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "quantization_config": _compressed("re:.*mlp.gate$"),
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
    "head_dim": 64,
}
_GRANITE = _COMMON | {
    "architectures": ["GraniteMoeForCausalLM"],
    "model_type": "granitemoe",
    "quantization_config": _compressed("re:.*router.*"),
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "intermediate_size": 64,
}

_MLP, _PLAIN = "model.layers.0.mlp.experts.", ("weight", "weight_scale")
QWEN = Model(_QWEN, (8, 128, 64), _MLP)
REFUSED = {
    name: QWEN._replace(config=quantized(_QWEN, name), names=_PLAIN)
    for name in ("quark", "quark-a8", "quark-a4", "mxfp4")
}
MODELS = {
    "DeepSeek V4 Pro": Model(
        _V4_PRO,
        (384, 128, 128),
        "layers.0.ffn.experts.",
        _NUMBERED,
        ("weight", "scale"),
        (torch.int8, torch.float8_e8m0fnu),
        oracle.DEEPSEEK,
        2.5,
    ),
    "Kimi K3": Model(
        _KIMI_K3,
        (896, 64, 32),
        "language_model.model.layers.0.block_sparse_moe.experts.",
        _NUMBERED,
        activation=oracle.KIMI,
        routed_scale=2.0,
    ),
    "MiMo": Model(_MIMO, (256, 128, 32), _MLP, names=_PLAIN),
    "compressed-tensors Qwen3": QWEN,
    **{
        f"{name} Qwen3": QWEN._replace(
            config=_QWEN | {"quantization_config": _compressed("re:.*mlp.gate$", name=name)}
        )
        for name in ("compressed-tensors-a8", "compressed-tensors-a4")
    },
    "compressed-tensors Granite": Model(
        _GRANITE, (8, 128, 64), "model.layers.0.block_sparse_moe.experts."
    ),
}
SMALL_V4 = MODELS["DeepSeek V4 Pro"]._replace(
    config=_V4_PRO
    | {
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "num_hidden_layers": 2,
        "moe_intermediate_size": 256,
        "compress_ratios": [0, 0],
    },
    sizes=(8, 128, 256),
)


def without_other_models(source):
    """A variable that spares the SGLang in `source` the import of some 300 other models."""
    names = {path.stem for path in (source / "sglang/srt/models").glob("*.py")}
    used = {"deepseek_v4", "granitemoe", "kimi_k3", "mimo_v2", "qwen3_moe"}
    return {"SGLANG_DISABLED_MODEL_ARCHS": ",".join(sorted(names - used))}
