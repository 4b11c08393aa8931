"""The launches of one call, in order."""

import torch
import triton

from dsv41_moe.kernels.moe.call import Batch, PackedLayer
from dsv41_moe.kernels.moe.hopper.gemm import grouped_gemm
from dsv41_moe.kernels.moe.stages.combine import combine
from dsv41_moe.kernels.moe.stages.quantize import quantize
from dsv41_moe.kernels.moe.stages.route import route
from dsv41_moe.kernels.moe.submit import Submit, launch_now
from dsv41_moe.kernels.moe.workspace import Buffers
from dsv41_moe.kernels.plans import Plan


def run(
    layer: PackedLayer, batch: Batch, buffers: Buffers, plan: Plan, submit: Submit = launch_now
) -> int:
    """Returns how many entries of the tile table the GEMMs ran."""
    geometry, activation = layer.geometry, layer.activation
    tile_count = route(geometry, batch, buffers, plan.tokens, submit)

    def gemm(source: torch.Tensor, scales: torch.Tensor | None, *, gated: bool) -> None:
        weights, tiling = (layer.gate_up, plan.gate_up) if gated else (layer.down, plan.down)
        blocks = triton.cdiv(weights.codes.shape[1], tiling.rows)
        submit(
            grouped_gemm,
            (tile_count * blocks,),
            source,
            scales,
            buffers.activated if gated else buffers.partials,
            weights.codes,
            weights.residuals,
            weights.exponents,
            weights.bias,
            buffers.sorted_routes,
            buffers.tiles,
            activation.bound,
            float(activation.alpha),
            float(activation.up_offset),
            INPUTS=geometry.hidden if gated else geometry.intermediate,
            OUTPUTS=geometry.intermediate if gated else geometry.hidden,
            TOP_K=geometry.top_k if gated else 1,
            GATED=gated,
            ROWS=tiling.rows,
            DEPTH=tiling.depth,
            STAGES=tiling.stages,
            TOKENS=plan.tokens,
            num_warps=tiling.warps,
        )

    if geometry.precision == "fp8":
        gemm(buffers.tokens_fp8, buffers.token_scales, gated=True)
        quantized = buffers.activated_fp8, buffers.activated_scales
        routes = batch.topk_ids.numel()
        quantize(buffers.activated, *quantized, routes, geometry.intermediate, submit)
        gemm(*quantized, gated=False)
    else:
        gemm(batch.tokens, None, gated=True)
        gemm(buffers.activated, None, gated=False)
    combine(batch, buffers, submit)
    return tile_count
