"""A walk over a whole model, for expert layers that we declined or that went around our hooks."""

from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

from dsv41_moe.adapter.layer import Layer, audit, left
from dsv41_moe.adapter.sglang import formats, translate
from dsv41_moe.adapter.sglang.method import method_of
from dsv41_moe.adapter.status import Decline, ModelReport


def examine(name: str, module: Any, strict: int) -> Layer | Decline | None:
    """A module's expert layer if it is one, or a refusal if it is not ours and must be."""
    if method := method_of(module):
        return method.claimed
    if (holder := formats.mxfp4_holder(module)) is not None:
        return left(name, module, translate.foreign_format(holder), strict)
    return left(name, module, None, strict) if isinstance(module, FusedMoE) else None


def report(model: torch.nn.Module, strict: int = 1) -> ModelReport:
    """What became of a loaded model's expert layers."""
    found = (examine(name, module, strict) for name, module in model.named_modules())
    return audit(type(model).__name__, filter(None, found))
