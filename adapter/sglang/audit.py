"""A walk over a whole model, for MXFP4 experts that went around our hooks."""

from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

from dsv41_moe.adapter.layer import Layer, audit, refusal
from dsv41_moe.adapter.sglang import formats, translate
from dsv41_moe.adapter.sglang.method import Dsv41Method
from dsv41_moe.adapter.status import ModelReport


def our_layer(name: str, module: Any) -> Layer | None:
    """The layer that we claimed in a module, or a refusal if it holds other MXFP4 experts."""
    method = getattr(module, "quant_method", None)
    if isinstance(method, Dsv41Method):
        return method.claimed
    if (holder := formats.mxfp4_holder(module)) is not None:
        raise refusal(name, translate.foreign_format(holder))
    return None


def report(model: torch.nn.Module) -> ModelReport:
    """What became of a loaded model's expert layers."""
    found = (our_layer(name, module) for name, module in model.named_modules())
    total = sum(isinstance(module, FusedMoE) for module in model.modules())
    return audit(type(model).__name__, list(filter(None, found)), total)
