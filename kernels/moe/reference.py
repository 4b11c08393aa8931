"""The reference backend: plain torch on the packed layout, rounding where the kernels round.

It is slow, and waits for the device. Products are summed in float64, where the order of a sum
does not reach the bits that are kept.
"""

from collections.abc import Iterator

import torch

from dsv41_moe.kernels.moe import fragments, layout
from dsv41_moe.kernels.moe.call import Batch, PackedLayer, Stages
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
        if bad.any() and not batch.fault:
            batch.fault.fill_(batch.bad_id_word)
        return ids.masked_fill(bad, -1)

    ids = batch.topk_ids
    if batch.expert_map is not None:
        ids = checked(ids, len(batch.expert_map))
        ids = batch.expert_map[ids].masked_fill(ids < 0, -1)
    return checked(ids, experts)


def _operand(rows: torch.Tensor, precision: Precision) -> torch.Tensor:
    """The values that a GEMM multiplies."""
    if precision == "bf16":
        return rows
    values, scales = quantize_rows(rows)
    return values.double() * scales


def _project(
    rows: torch.Tensor, projection: layout.Projection, expert: int, precision: Precision
) -> torch.Tensor:
    outputs = rows.double() @ layout.unpack(projection, expert, precision).double().T
    return outputs if projection.bias is None else outputs + projection.bias[expert]


def _by_expert(routes: torch.Tensor) -> Iterator[tuple[int, tuple[torch.Tensor, ...]]]:
    """Each expert that has routes, and their tokens and slots."""
    return ((each, torch.where(routes == each)) for each in set(routes.flatten().tolist()) - {-1})


def _first_gemm(layer: PackedLayer, tokens: torch.Tensor, routes: torch.Tensor) -> torch.Tensor:
    geometry = layer.geometry
    activated = tokens.new_zeros(*routes.shape, geometry.intermediate, dtype=torch.bfloat16)
    for expert, at in _by_expert(routes):
        gate_up = _project(tokens[at[0]], layer.gate_up, expert, geometry.precision)
        activated[at] = layer.activation(*fragments.split_pairs(gate_up)).bfloat16()
    return activated


def _second_gemm(layer: PackedLayer, activated: torch.Tensor, routes: torch.Tensor) -> torch.Tensor:
    geometry = layer.geometry
    partials = activated.new_zeros(*routes.shape, geometry.hidden, dtype=torch.bfloat16)
    for expert, at in _by_expert(routes):
        down = _project(activated[at], layer.down, expert, geometry.precision)
        partials[at] = down[:, : geometry.hidden].bfloat16()
    return partials


def _sum(batch: Batch, partials: torch.Tensor, routes: torch.Tensor) -> torch.Tensor:
    weights = batch.topk_weights.double().masked_fill(routes < 0, 0)
    total = torch.zeros_like(batch.tokens, dtype=torch.float32)
    for slot in range(routes.shape[1]):
        total = (total + weights[:, slot, None] * partials[:, slot]).float()
    return batch.out.copy_(total)


@torch.no_grad()
def run(layer: PackedLayer, batch: Batch) -> Stages:
    precision = layer.geometry.precision
    routes = local_experts(batch, layer.geometry.experts)
    tokens = _operand(batch.tokens, precision)
    activated = _first_gemm(layer, tokens, routes)
    requantised = _operand(activated, precision)
    partials = _second_gemm(layer, requantised, routes)
    batch.counters.add_(batch.counters.new_tensor([batch.calls, len(tokens)]))
    return Stages(routes, tokens, activated, requantised, partials, _sum(batch, partials, routes))
