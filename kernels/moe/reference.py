"""The reference backend: plain torch on the packed layout, rounding where the kernels round.

It is slow, and waits for the device. Products are summed in float64, where the order of a sum
does not reach the bits that are kept.
"""

import torch

from dsv41_moe.kernels.moe import fragments, layout
from dsv41_moe.kernels.moe.call import Batch, PackedLayer
from dsv41_moe.kernels.moe.workspace import BAD_EXPERT_ID
from dsv41_moe.kernels.plans import Precision

_E4M3_MAX = torch.finfo(torch.float8_e4m3fn).max


def quantize_rows(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row in E4M3, and the smallest power of two that brings it into range.

    The scale of a row that is not finite is NaN.
    """
    peaks = rows.double().abs().amax(-1, keepdim=True)
    scales = (peaks / _E4M3_MAX).log2().ceil().clamp(min=-126).exp2()
    scales = scales.where(peaks.isfinite(), torch.nan)
    return (rows / scales).to(torch.float8_e4m3fn), scales.float()


def local_experts(batch: Batch, experts: int) -> torch.Tensor:
    """Each route's expert on this device, or -1. An id that names no expert sets the fault word."""

    def checked(ids: torch.Tensor, count: int) -> torch.Tensor:
        bad = (ids < -1) | (ids >= count)
        batch.fault.masked_fill_(bad.any(), BAD_EXPERT_ID)
        return ids.masked_fill(bad, -1)

    ids = batch.topk_ids
    if batch.expert_map is not None:
        ids = checked(ids, len(batch.expert_map))
        ids = batch.expert_map[ids].masked_fill(ids < 0, -1)
    return checked(ids, experts)


def _project(
    rows: torch.Tensor, projection: layout.Projection, expert: int, precision: Precision
) -> torch.Tensor:
    if precision == "fp8":
        values, scales = quantize_rows(rows)
        rows = values.double() * scales
    outputs = rows.double() @ layout.unpack(projection, expert, precision).double().T
    return outputs if projection.bias is None else outputs + projection.bias[expert]


def run(layer: PackedLayer, batch: Batch) -> None:
    geometry, precision = layer.geometry, layer.geometry.precision
    routes = local_experts(batch, geometry.experts)
    partials = batch.tokens.new_zeros(*routes.shape, geometry.hidden)
    for expert in set(routes.flatten().tolist()) - {-1}:
        tokens, slots = torch.where(routes == expert)
        gate_up = _project(batch.tokens[tokens], layer.gate_up, expert, precision)
        activated = layer.activation(*fragments.split_pairs(gate_up)).bfloat16()
        down = _project(activated, layer.down, expert, precision)
        partials[tokens, slots] = down[:, : geometry.hidden].bfloat16()
    weights = batch.topk_weights.double().masked_fill(routes < 0, 0)
    total = torch.zeros_like(batch.tokens, dtype=torch.float32)
    for slot in range(geometry.top_k):
        total = (total + weights[:, slot, None] * partials[:, slot]).float()
    batch.out.copy_(total)
