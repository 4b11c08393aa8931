"""A layer's weights under the names that checkpoints use, for a model's own loader to take."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from dsv41_moe.adapter.engine import Weights

Named = Iterator[tuple[str, torch.Tensor]]


def shell(cls: Any = Module, **attributes: Any) -> Any:
    """An instance of a model's class that was never initialised, and has only these parts."""
    module = cls.__new__(cls)
    Module.__init__(module)
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def by_expert(
    weights: Weights,
    prefix: str = "",
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    scale: str = "weight_scale",
) -> Named:
    """A tensor for each expert and projection."""
    for kind, gate_up, down in (
        ("weight", weights.w13, weights.w2),
        (scale, weights.w13_scale, weights.w2_scale),
    ):
        for projection, stack in zip(projections, (*gate_up.chunk(2, 1), down), strict=True):
            for expert, tensor in enumerate(stack):
                yield f"{prefix}{expert}.{projection}.{kind}", tensor


def as_deepseek(weights: Weights, scale: str) -> Named:
    return by_expert(weights, "layers.0.ffn.experts.", ("w1", "w3", "w2"), scale)


def as_gpt_oss(weights: Weights) -> Named:
    """All experts in each tensor, with gate and up rows in turns."""

    def in_turns(tensor: Any) -> torch.Tensor:
        return torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2)

    tensors: dict[str, Any] = {
        "gate_up_proj_blocks": in_turns(weights.w13).unflatten(-1, (-1, 16)),
        "gate_up_proj_scales": in_turns(weights.w13_scale),
        "gate_up_proj_bias": in_turns(weights.w13_bias),
        "down_proj_blocks": weights.w2.unflatten(-1, (-1, 16)),
        "down_proj_scales": weights.w2_scale,
        "down_proj_bias": weights.w2_bias,
    }
    return ((f"model.layers.0.mlp.experts.{name}", tensor) for name, tensor in tensors.items())
