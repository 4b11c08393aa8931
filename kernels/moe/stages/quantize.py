"""Activations to E4M3, under one power-of-two scale a row."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from dsv41_moe.kernels.moe.submit import Submit, launch_now

_BLOCK_VALUES = 4096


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
    block = tl.load(source + offsets, mask, 0.0).to(tl.float32)
    # As integers, magnitudes keep their order, with NaN above infinity.
    peaks = tl.max(block.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    # E4M3 ends at 1.75 * 2**8: a mantissa above 1.75 carries into the exponent.
    exponents = tl.maximum((tl.minimum(peaks, 0x7F800000) + 0x1FFFFF >> 23) - 8, 1)
    inverses = (254 - exponents << 23).to(tl.float32, bitcast=True)
    scale_bits = tl.where(peaks < 0x7F800000, exponents << 23, 0x7FC00000)
    tl.store(values + offsets, (block * inverses[:, None]).to(tl.float8e4nv), mask)
    tl.store(scales + rows, scale_bits.to(tl.float32, bitcast=True), live)


@triton.jit(do_not_specialize=["row_count"])
def _quantize(
    source: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    gdc_launch_dependents()
    gdc_wait()
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    quantize_block(source, values, scales, rows, rows < row_count, WIDTH, SPAN)


def quantize(
    source: torch.Tensor,
    values: torch.Tensor,
    scales: torch.Tensor,
    rows: int,
    width: int,
    submit: Submit = launch_now,
) -> None:
    """Quantise `rows` rows of `source` into `values` and `scales`."""
    span = triton.next_power_of_2(width)
    block_rows = max(1, _BLOCK_VALUES // span)
    submit(
        _quantize,
        (triton.cdiv(rows, block_rows),),
        source,
        values,
        scales,
        rows,
        width,
        span,
        block_rows,
        num_warps=4 if span <= 2 * _BLOCK_VALUES else 8,
    )
