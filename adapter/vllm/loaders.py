"""Load one layer through its model's own loader, under the names that checkpoints use.

The model is an instance of vLLM's class that was never initialised, and has only that layer.
"""

from collections.abc import Iterator
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import Module, ModuleList
from vllm.config import get_current_vllm_config

from dsv41_moe.adapter.engine import LayerShape, Weights

DEEPSEEK = {"deepseek": "vllm.models.deepseek_v41", "deepseek-v4": "vllm.models.deepseek_v4"}
"""Each family's package."""


def _shell(cls: Any = Module, **attributes: Any) -> Any:
    module = cls.__new__(cls)
    Module.__init__(module)
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def _by_expert(weights: Weights, gate: str, up: str, down: str) -> Iterator[tuple[str, Any]]:
    for kind, gate_up, down_tensor in (
        ("weight", weights.w13, weights.w2),
        ("weight_scale", weights.w13_scale, weights.w2_scale),
    ):
        stacks = (*gate_up.chunk(2, 1), down_tensor)
        for projection, stack in zip((gate, up, down), stacks, strict=True):
            yield from ((f"{expert}.{projection}.{kind}", t) for expert, t in enumerate(stack))


def _load_deepseek(runner: Any, shape: LayerShape, weights: Weights) -> None:
    ffn = _shell(experts=runner, use_native_mega_moe=False, n_redundant_experts=0)
    model = _shell(
        import_module(f"{DEEPSEEK[shape.family]}.nvidia.model").DeepseekV4Model,
        layers=ModuleList([_shell(ffn=ffn)]),
        start_layer=0,
        end_layer=1,
        config=SimpleNamespace(n_routed_experts=shape.experts),
        quant_config=None,
        use_sequence_parallel=False,
    )
    named = _by_expert(weights, "w1", "w3", "w2")
    model.load_weights((f"layers.0.ffn.experts.{name}", tensor) for name, tensor in named)


def _load_gpt_oss(runner: Any, shape: LayerShape, weights: Weights) -> None:
    from vllm.model_executor.models.gpt_oss import GptOssForCausalLM, GptOssModel

    config = SimpleNamespace(
        num_local_experts=shape.experts,
        intermediate_size=shape.intermediate,
        quantization_config={"quant_method": "mxfp4"},
    )
    model = _shell(
        GptOssModel,
        layers=ModuleList([_shell(mlp=_shell(experts=runner))]),
        config=config,
        parallel_config=get_current_vllm_config().parallel_config,
    )

    def in_turns(tensor: Any) -> torch.Tensor:
        return torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2)

    tensors = {
        "gate_up_proj_blocks": in_turns(weights.w13).unflatten(-1, (-1, 16)),
        "gate_up_proj_scales": in_turns(weights.w13_scale),
        "gate_up_proj_bias": in_turns(weights.w13_bias),
        "down_proj_blocks": weights.w2.unflatten(-1, (-1, 16)),
        "down_proj_scales": weights.w2_scale,
        "down_proj_bias": weights.w2_bias,
    }
    named = ((f"model.layers.0.mlp.experts.{name}", tensor) for name, tensor in tensors.items())
    _shell(GptOssForCausalLM, model=model, config=config).load_weights(named)


def load(runner: Any, shape: LayerShape, weights: Weights) -> None:
    """Hand the whole of a layer's checkpoint to this rank, which takes its share."""
    if shape.family in DEEPSEEK:
        _load_deepseek(runner, shape, weights)
    elif shape.family == "gpt-oss":
        _load_gpt_oss(runner, shape, weights)
    else:
        list(runner.load_weights(_by_expert(weights, "gate_proj", "up_proj", "down_proj")))
