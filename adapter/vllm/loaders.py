"""Load one layer through its model's own loader."""

from importlib import import_module
from types import SimpleNamespace
from typing import Any

from torch.nn import ModuleList
from vllm.config import get_current_vllm_config

from dsv41_moe.adapter.checkpoints import as_deepseek, as_gpt_oss, by_expert, shell
from dsv41_moe.adapter.engine import LayerShape, Weights

DEEPSEEK = {"deepseek": "vllm.models.deepseek_v41", "deepseek-v4": "vllm.models.deepseek_v4"}
"""Each family's package."""


def _load_deepseek(runner: Any, shape: LayerShape, weights: Weights) -> None:
    ffn = shell(experts=runner, use_native_mega_moe=False, n_redundant_experts=0)
    model = shell(
        import_module(f"{DEEPSEEK[shape.family]}.nvidia.model").DeepseekV4Model,
        layers=ModuleList([shell(ffn=ffn)]),
        start_layer=0,
        end_layer=1,
        config=SimpleNamespace(n_routed_experts=shape.experts),
        quant_config=None,
        use_sequence_parallel=False,
    )
    model.load_weights(as_deepseek(weights, "weight_scale"))


def _load_gpt_oss(runner: Any, shape: LayerShape, weights: Weights) -> None:
    from vllm.model_executor.models.gpt_oss import GptOssForCausalLM, GptOssModel

    config = SimpleNamespace(
        num_local_experts=shape.experts,
        intermediate_size=shape.intermediate,
        quantization_config={"quant_method": "mxfp4"},
    )
    model = shell(
        GptOssModel,
        layers=ModuleList([shell(mlp=shell(experts=runner))]),
        config=config,
        parallel_config=get_current_vllm_config().parallel_config,
    )
    shell(GptOssForCausalLM, model=model, config=config).load_weights(as_gpt_oss(weights))


def load(runner: Any, shape: LayerShape, weights: Weights) -> None:
    """Hand the whole of a layer's checkpoint to this rank, which takes its share."""
    if shape.family in DEEPSEEK:
        _load_deepseek(runner, shape, weights)
    elif shape.family == "gpt-oss":
        _load_gpt_oss(runner, shape, weights)
    else:
        list(runner.load_weights(by_expert(weights)))
