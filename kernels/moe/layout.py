"""The packed form of a projection's weights, and the conversion to it and back.

Codes are in fragment order. A scale is split in two: an exponent for the row, applied after the
GEMM, and a residual for the group, applied while decoding. The split is exact while a row's scales
stay inside the precision's window. A group of zeros is zero under any scale, and does not count.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from dsv41_moe.kernels.moe import fragments, mxfp4
from dsv41_moe.kernels.plans import PANEL, Precision

SLICE_BYTES = 64 << 20
"""Codes converted at once. Temporaries are a few times this."""


@dataclass(frozen=True)
class Window:
    """How one precision holds a row's scales."""

    span: int
    """The most by which the scale bytes of a row may differ."""
    peak_residual: int
    """The residual of the row's largest scale."""
    peak_exponent: int
    """A code decoded under that residual is its E2M1 value times two to this."""


WINDOWS: dict[Precision, Window] = {
    # From 0.5 as E4M3's smallest normal number to 6 as 384.
    "fp8": Window(span=11, peak_residual=11, peak_exponent=6),
    # The residual is the exponent field of a bf16 factor. At the far end, 0.5 is the last denormal.
    "bf16": Window(span=132, peak_residual=253, peak_exponent=0),
}
_LOWEST_PEAK = 11  # keeps every row's factor a normal float32


@dataclass(frozen=True)
class Projection:
    """One GEMM's packed weights. Every tensor is contiguous, with experts first."""

    codes: torch.Tensor
    """uint8 [E, rows, C/2], in fragment order; rows are padded to a multiple of 64."""
    residuals: torch.Tensor
    """uint8 [E, rows, C/32], in fragment order. FP8's are nibbles, in half as many rows."""
    exponents: torch.Tensor
    """uint8 [E, rows]: the exponent field of each row's float32 factor."""
    bias: torch.Tensor | None = None
    """[E, rows]."""


def _slices(codes: torch.Tensor) -> Iterator[slice]:
    step = max(1, SLICE_BYTES // codes[0].numel())
    return (slice(start, start + step) for start in range(0, len(codes), step))


def _depths(codes: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's largest scale, and how far below it each group lies."""
    first, second = codes.view(torch.int64).unflatten(-1, (-1, 2)).unbind(-1)
    nonzero = ((first | second) & 0x7777_7777_7777_7777) != 0
    peaks = (scales * nonzero).amax(-1, keepdim=True).clamp(min=_LOWEST_PEAK)
    return peaks.squeeze(-1), (peaks - scales) * nonzero


def scale_spans(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """For each expert of a checkpoint's projection, the span of its widest row."""
    return torch.cat([_depths(codes[at], scales[at])[1].amax((1, 2)) for at in _slices(codes)])


def _whole_panels(data: torch.Tensor) -> torch.Tensor:
    missing = -data.shape[1] % PANEL
    if not missing:
        return data
    return torch.cat([data, data.new_zeros(len(data), missing, *data.shape[2:])], 1)


def pack(
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    precision: Precision,
    order_rows: Callable[[torch.Tensor], torch.Tensor] = lambda rows: rows,
) -> Projection:
    """Convert a checkpoint's projection, whose spans fit `precision`, in its own storage.

    Only a projection that ends in half a panel is copied. FP8's residuals are a new tensor, of half
    the scales' size.
    """
    window = WINDOWS[precision]
    codes, scales = _whole_panels(codes), _whole_panels(scales)
    exponents, residuals = scales.new_empty(scales.shape[:2]), scales
    if precision == "fp8":
        residuals = torch.empty_like(scales[:, ::2], memory_format=torch.contiguous_format)
    for at in _slices(codes):
        plain = order_rows(codes[at])
        peaks, depths = _depths(plain, order_rows(scales[at]))
        exponents[at] = peaks - window.peak_exponent
        ordered = fragments.order_scales(window.peak_residual - depths)
        if precision == "fp8":
            upper, lower = ordered.view(len(ordered), -1, ordered.shape[2], 2).unbind(-1)
            ordered = upper | lower << 4
        residuals[at] = ordered
        codes[at] = fragments.order_codes(plain, precision)
    if bias is not None:
        bias = order_rows(_whole_panels(bias))
    return Projection(codes, residuals, exponents, bias)


def unpack(projection: Projection, expert: int, precision: Precision) -> torch.Tensor:
    """One expert's weights as float32 [rows, C], with rows in the order they were packed in."""
    window = WINDOWS[precision]
    residuals = projection.residuals[expert]
    if precision == "fp8":
        residuals = torch.stack([residuals & 15, residuals >> 4], -1).view(-1, residuals.shape[1])
    depths = window.peak_residual - fragments.order_scales(residuals, inverse=True)
    peaks = projection.exponents[expert] + window.peak_exponent
    codes = fragments.order_codes(projection.codes[expert], precision, inverse=True)
    return mxfp4.dequantize(codes, peaks.unsqueeze(-1) - depths)
