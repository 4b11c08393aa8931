"""A walk over a whole model, for expert layers that we declined or that went around our hook."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts

from dsv41_moe.adapter.layer import Layer, audit, left
from dsv41_moe.adapter.status import Decline, ModelReport
from dsv41_moe.adapter.vllm import formats, translate
from dsv41_moe.adapter.vllm.method import Dsv41Method


def walk(model: torch.nn.Module, strict: int) -> list[Layer | Decline]:
    """Each expert layer, or a refusal of one that is not ours and must be at this level."""
    found: list[Layer | Decline] = []
    for name, module in model.named_modules():
        method = module.quant_method if isinstance(module, RoutedExperts) else None
        if isinstance(method, Dsv41Method):
            found.append(method.claimed)
        elif formats.is_mxfp4(method) or formats.is_mega_moe(module):
            found.append(left(name, module, translate.foreign_format(method or module), strict))
        elif isinstance(module, RoutedExperts):
            found.append(left(name, module, None, strict))
    return found


def configured_layers(config: Any) -> list[Layer]:
    """Our layers among those that were built under a vLLM configuration."""
    built = config.compilation_config.static_forward_context.values()
    experts = (getattr(runner, "routed_experts", None) for runner in built)
    methods = (getattr(module, "quant_method", None) for module in experts)
    return [method.claimed for method in methods if isinstance(method, Dsv41Method)]


def report(model: torch.nn.Module, strict: int = 1) -> ModelReport:
    """What became of a loaded model's expert layers."""
    return audit(type(model).__name__, walk(model, strict))
