"""A walk over a whole model, for MXFP4 experts that went around our hook."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts

from dsv41_moe.adapter.layer import Layer, audit, refusal
from dsv41_moe.adapter.status import ModelReport
from dsv41_moe.adapter.vllm import formats, translate
from dsv41_moe.adapter.vllm.method import Dsv41Method


def our_layers(model: torch.nn.Module) -> list[Layer]:
    """The layers that we claimed, or a refusal if the model has other MXFP4 experts."""
    layers = []
    for name, module in model.named_modules():
        method = module.quant_method if isinstance(module, RoutedExperts) else None
        if isinstance(method, Dsv41Method):
            layers.append(method.claimed)
        elif formats.is_mxfp4(method) or formats.is_mega_moe(module):
            raise refusal(name, translate.foreign_format(method or module))
    return layers


def configured_layers(config: Any) -> list[Layer]:
    """Our layers among those that were built under a vLLM configuration."""
    built = config.compilation_config.static_forward_context.values()
    experts = (getattr(runner, "routed_experts", None) for runner in built)
    methods = (getattr(module, "quant_method", None) for module in experts)
    return [method.claimed for method in methods if isinstance(method, Dsv41Method)]


def report(model: torch.nn.Module) -> ModelReport:
    """What became of a loaded model's expert layers."""
    total = sum(isinstance(module, RoutedExperts) for module in model.modules())
    return audit(type(model).__name__, our_layers(model), total)
