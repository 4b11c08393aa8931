"""Activations to E4M3, under one power-of-two scale a row."""

import triton
import triton.language as tl

from dsv41_moe.kernels.moe.stages.dependent import let_next_launch_start
from dsv41_moe.kernels.moe.stages.progress import (
    advance,
    await_progress,
    outlast_earlier_launches,
    when_activated,
)
from dsv41_moe.kernels.moe.stages.tiles import POSITIONS
from dsv41_moe.kernels.moe.step import Step, ceil_div
from dsv41_moe.kernels.moe.workspace import Buffers
from dsv41_moe.kernels.plans import Geometry

_BLOCK_VALUES = 4096


@triton.jit
def magnitudes(values: tl.tensor) -> tl.tensor:
    """As integers they keep their order, with NaN above infinity."""
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def row_scale(peaks: tl.tensor) -> tl.tuple:
    """The scale of rows with these largest `magnitudes`, and its inverse."""
    # E4M3 ends at 1.75 * 2**8: a mantissa above 1.75 carries into the exponent.
    exponents = tl.maximum((tl.minimum(peaks, 0x7F800000) + 0x1FFFFF >> 23) - 8, 1)
    scales = tl.where(peaks < 0x7F800000, exponents << 23, 0x7FC00000)
    return scales.to(tl.float32, bitcast=True), (254 - exponents << 23).to(tl.float32, bitcast=True)


@triton.jit
def quantize_block(
    source: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Quantise the `live` ones of a vector of `rows`. SPAN is WIDTH, up to a power of two."""
    columns = tl.arange(0, SPAN)[None, :]
    offsets = rows[:, None] * WIDTH + columns
    mask = live[:, None] & (columns < WIDTH)
    block = tl.load(source + offsets, mask, 0.0)
    scale, inverse = row_scale(tl.max(magnitudes(block), 1))
    tl.store(values + offsets, (block.to(tl.float32) * inverse[:, None]).to(tl.float8e4nv), mask)
    tl.store(scales + rows, scale, live)


@triton.jit
def _requantize(
    source: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    header: tl.tensor,
    progress: tl.tensor,
    ACTIVATED: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    let_next_launch_start()
    positions = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    served = tl.load(header + POSITIONS, volatile=True)
    if tl.program_id(0) * BLOCK < served:
        await_progress(progress + tl.minimum(positions, served - 1), ACTIVATED)
        quantize_block(source, values, scales, positions, positions < served, WIDTH, SPAN)
        advance(progress + positions, 1, positions < served)
    outlast_earlier_launches()


def requantize_step(geometry: Geometry, buffers: Buffers) -> Step:
    """Quantise the first GEMM's output for the second."""
    top_k, width = geometry.top_k, geometry.intermediate
    span = triton.next_power_of_2(width)
    positions = max(1, _BLOCK_VALUES // span)
    sizes = width, span, positions
    tensors = buffers.activated, buffers.activated_fp8, buffers.activated_scales
    return Step(
        _requantize,
        lambda rows: ceil_div(rows * top_k, positions),
        (*tensors, buffers.header, buffers.progress, when_activated(geometry), *sizes),
        {"num_warps": 4 if span <= 2 * _BLOCK_VALUES else 8},
    )
