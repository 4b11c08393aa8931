"""The grouped GEMM: programs stay on their multiprocessors, and claim jobs until none is left.

The gated form gathers tokens, applies the activation, and writes by position. The other form reads
by position and scatters by route.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from dsv41_moe.kernels.moe.call import PackedLayer
from dsv41_moe.kernels.moe.devices import gpu_of
from dsv41_moe.kernels.moe.pipeline.board import Inputs, Outputs, open_board
from dsv41_moe.kernels.moe.pipeline.consumer import consume
from dsv41_moe.kernels.moe.pipeline.row_loader import quantize_rows
from dsv41_moe.kernels.moe.pipeline.shape import constants, describe, mean_registers
from dsv41_moe.kernels.moe.pipeline.token_loader import load_tokens
from dsv41_moe.kernels.moe.pipeline.warps import LOADER_WARPS
from dsv41_moe.kernels.moe.pipeline.weight_loader import load_weights
from dsv41_moe.kernels.moe.stages.ids import ID_ARGUMENTS
from dsv41_moe.kernels.moe.step import Step
from dsv41_moe.kernels.moe.workspace import Buffers
from dsv41_moe.kernels.plans import TILINGS, Plan


@gluon.jit(
    do_not_specialize=["rows", "map_size"],
    do_not_specialize_on_alignment=["topk_ids", "expert_map"],
)
def grouped_gemm(
    rows: gl.tensor,
    topk_ids: gl.tensor,
    expert_map: gl.tensor,
    map_size: gl.tensor,
    source: gl.tensor,
    scales: gl.tensor,
    target: gl.tensor,
    codes: gl.tensor,
    residuals: gl.tensor,
    exponents: gl.tensor,
    bias: gl.tensor,
    sorted_routes: gl.tensor,
    tiles: gl.tensor,
    header: gl.tensor,
    progress: gl.tensor,
    limit: gl.tensor,
    alpha: gl.tensor,
    up_offset: gl.tensor,
    beta: gl.tensor,
    linear_beta: gl.tensor,
    SIZES: gl.constexpr,
) -> None:
    SHAPE: gl.constexpr = constants(SIZES)
    pairs = residuals if SHAPE.bits == 8 else residuals.to(gl.pointer_type(gl.uint16))
    board = open_board(pairs, bias, SHAPE)
    weights = (codes.to(gl.pointer_type(gl.int32)), pairs, exponents, bias)
    outputs = Outputs(target, (limit, alpha, up_offset, beta, linear_beta), progress)
    tables, inputs = (tiles, header), Inputs(source, scales, sorted_routes, progress)
    OTHERS: gl.constexpr = SHAPE.consumers - 1
    gl.warp_specialize(
        [
            (consume, (board, outputs, gl.constexpr(role), SHAPE))
            if role <= OTHERS
            else (
                load_weights,
                (board, weights, tables, (rows, (topk_ids, expert_map, map_size)), SHAPE),
            )
            if role == SHAPE.consumers
            else (quantize_rows if SHAPE.quantizes else load_tokens, (board, inputs, SHAPE))
            for role in (0, 1, 2, 3, 4, 5)[: SHAPE.consumers + 2]
        ],
        [4] * OTHERS + [LOADER_WARPS] * 2,
        *([[SHAPE.registers] * OTHERS + [SHAPE.loader_registers] * 2] if SHAPE.wgmma else []),
    )


def gemm_step(layer: PackedLayer, buffers: Buffers, plan: Plan, *, gated: bool) -> Step:
    """Under a plan that does not sort, it reads the batch's ids and bf16 rows, and no table."""
    geometry, activation, gpu = layer.geometry, layer.activation, gpu_of(buffers.tiles.device)
    weights = layer.gate_up if gated else layer.down
    tiling = TILINGS[layer.family, geometry.precision][plan.name][0 if gated else 1]
    shape = describe(layer, gpu, tiling, plan.tokens, gated=gated)

    def programs(rows: int) -> int:
        routes = rows * geometry.top_k
        tiles = min(routes, geometry.experts + routes // plan.tokens)
        return min(tiles * shape.blocks, gpu.multiprocessors * tiling.resident)

    source: torch.Tensor | str = "tokens" if gated else buffers.activated
    if plan.sorts and geometry.precision == "fp8":
        source = buffers.tokens_fp8 if gated else buffers.activated_fp8
    arguments = (
        *((None,) * 4 if plan.sorts else ("rows", *ID_ARGUMENTS)),
        source,
        buffers.token_scales if gated else buffers.activated_scales,
        buffers.activated if gated else buffers.partials,
        weights.codes,
        weights.residuals,
        weights.exponents,
        weights.bias if shape.biased else weights.exponents,  # any pointer, to lend its type
        buffers.sorted_routes,
        buffers.tiles,
        buffers.header,
        buffers.progress,
        activation.bound,
        float(activation.alpha),
        float(activation.up_offset),
        *(activation.betas.get(name) if gated else None for name in ("beta", "linear_beta")),
        tuple(vars(shape).items()),
    )
    if shape.wgmma:
        return Step(grouped_gemm, programs, arguments, {"maxnreg": mean_registers(shape)})
    # Given maxnreg, Triton moves registers between warps, which Ampere and Ada cannot.
    options = {"ptx_options": f"--minnctapersm={tiling.resident}"}
    return Step(grouped_gemm, programs, arguments, options)
