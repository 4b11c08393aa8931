"""Small integers through every tile shape of a plan, which must give the reference's bits.

ptxas has miscompiled wgmma with a register operand, in some shapes only, and says nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from dsv41_moe.kernels.moe import reference
from dsv41_moe.kernels.moe.activation import Activation
from dsv41_moe.kernels.moe.call import Batch, PackedLayer
from dsv41_moe.kernels.moe.checkpoint import Checkpoint
from dsv41_moe.kernels.moe.mxfp4 import SCALE_BIAS
from dsv41_moe.kernels.plans import GROUP, Plan, tile_widths
from dsv41_moe.kernels.refusal import Refusal

# With these, no sum needs more than the 13 bits that FP8 tensor cores keep, at any width.
_ZERO_OR_ONE = 0xAA
_INPUTS_IN_A_ROW = 4
_HALF_OF_GATE_TIMES_UP = Activation(limit=2.0, alpha=0.0)
_BETA_THAT_CAPS_NOTHING = 2.0**30


def _one_expert(layer: PackedLayer, generator: torch.Generator) -> PackedLayer:
    """It runs the same kernels as `layer`, provided that no route goes past its first expert."""
    geometry, tensors = layer.geometry, []
    hidden, intermediate = geometry.hidden, geometry.intermediate
    for rows, columns in ((2 * intermediate, hidden), (hidden, intermediate)):
        codes, scales = (layer.down.codes.new_empty(1, rows, columns // n) for n in (2, GROUP))
        tensors.append(codes.random_(generator=generator).bitwise_and_(_ZERO_OR_ONE))
        tensors.append(scales.random_(SCALE_BIAS - 1, SCALE_BIAS + 1, generator=generator))
    w13, w13_scale, w2, w2_scale = tensors
    checkpoint = Checkpoint(w13, w13_scale, w2, w2_scale, None, None, top_k=1, interleaved=False)
    gate_up, down = (
        packed if real.bias is None else replace(packed, bias=torch.zeros_like(real.bias[:1]))
        for packed, real in zip(
            checkpoint.pack(geometry.precision), (layer.gate_up, layer.down), strict=True
        )
    )
    betas: dict[str, Any] = dict.fromkeys(layer.activation.betas, _BETA_THAT_CAPS_NOTHING)
    activation = replace(_HALF_OF_GATE_TIMES_UP, **betas)
    return replace(layer, activation=activation, gate_up=gate_up, down=down)


def _call(layer: PackedLayer, like: Batch, rows: int, generator: torch.Generator) -> Batch:
    hidden, top_k = layer.geometry.hidden, layer.geometry.top_k
    tokens = like.tokens.new_zeros(rows, hidden)
    columns = tokens.new_empty(rows, _INPUTS_IN_A_ROW, dtype=torch.int64)
    tokens.scatter_(1, columns.random_(hidden, generator=generator), 1)
    ids = tokens.new_full((rows, top_k), -1, dtype=torch.int32)
    ids[:, 0] = 0
    return like._replace(
        tokens=tokens,
        topk_ids=ids,
        topk_weights=torch.ones_like(ids, dtype=torch.float32),
        expert_map=None if like.expert_map is None else torch.zeros_like(like.expert_map),
        out=torch.empty_like(tokens),
    )


def self_test(
    layer: PackedLayer,
    plans: Sequence[Plan],
    like: Batch,
    most_rows: int,
    launch: Callable[[PackedLayer, Batch, Plan], object],
) -> None:
    """`like` lends its types, its fault word and its counters to calls of up to `most_rows`."""
    generator = torch.Generator(like.tokens.device).manual_seed(0)
    small = _one_expert(layer, generator)
    call = _call(layer, like, min(most_rows, max(plan.tokens for plan in plans)), generator)
    wanted = reference.run(small, call).sum.clone()
    for plan in plans:
        for width in tile_widths(plan.tokens):
            rows = min(width, plan.tokens, len(wanted))
            part = call.chunk(0, rows)
            part.out.fill_(torch.nan)
            launch(small, part, plan)
            if not torch.equal(part.out, wanted[:rows]):
                raise Refusal(
                    f"plan {plan.name} gives a wrong sum of small integers for {rows} tokens",
                    "kernels that this Triton and its ptxas compile correctly",
                    "install another Triton release, and report this one",
                )
