"""A call's stages, read back from the scratch that its kernels left."""

import torch

from dsv41_moe.kernels.moe.call import Batch, Stages
from dsv41_moe.kernels.moe.stages.tiles import TILES
from dsv41_moe.kernels.moe.workspace import Buffers
from dsv41_moe.kernels.plans import Geometry


def _placement(buffers: Buffers, routes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each route's expert and position, by the tables that the GEMMs go by."""
    experts = buffers.tiles.new_full((routes,), -1)
    positions = torch.zeros_like(experts)
    for size, expert, first in _tiles(buffers.tiles[: int(buffers.header[TILES.value])]):
        members = buffers.sorted_routes[first : first + size]
        experts[members] = expert
        positions[members] = torch.arange(first, first + size, device=positions.device)
    return experts, positions


def _tiles(table: torch.Tensor) -> list[list[int]]:
    """As `tiles.read_tile` unpacks them."""
    return torch.stack([table & 0xFFFF, table >> 16 & 0xFFFF, table >> 32], 1).tolist()


def read_stages(geometry: Geometry, batch: Batch, buffers: Buffers) -> Stages:
    rows, routes = len(batch.tokens), batch.topk_ids.numel()
    experts, positions = _placement(buffers, routes)

    def matrix(flat: torch.Tensor, height: int, width: int) -> torch.Tensor:
        return flat[: height * width].view(height, width).double()

    def by_token(values: torch.Tensor) -> torch.Tensor:
        return values.where(experts[:, None] >= 0, 0).view(rows, geometry.top_k, -1)

    tokens = batch.tokens
    activated = requantised = matrix(buffers.activated, routes, geometry.intermediate)
    if geometry.precision == "fp8":
        tokens = matrix(buffers.tokens_fp8, *tokens.shape) * matrix(buffers.token_scales, rows, 1)
        requantised = matrix(buffers.activated_fp8, *activated.shape)
        requantised *= matrix(buffers.activated_scales, routes, 1)
    return Stages(
        experts.view(rows, -1),
        tokens,
        by_token(activated[positions]),
        by_token(requantised[positions]),
        by_token(matrix(buffers.partials, routes, geometry.hidden)),
        batch.out,
    )
