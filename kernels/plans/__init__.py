"""Plans, launch limits and scratch sizes: plain arithmetic, with no torch or Triton."""

from dsv41_moe.kernels.plans.choice import (
    PLANS,
    Plan,
    choose_plan,
    tile_widths,
)
from dsv41_moe.kernels.plans.geometry import GROUP, PANEL, Geometry, Precision
from dsv41_moe.kernels.plans.gpus import Family, Gpu
from dsv41_moe.kernels.plans.schedule import Schedule
from dsv41_moe.kernels.plans.scratch import (
    ROUTE_SHARES,
    chunk_rows,
    launch_limit,
    scratch_bytes,
    scratch_regions,
)
from dsv41_moe.kernels.plans.tilings import TILINGS, Tiling

__all__ = [
    "GROUP",
    "PANEL",
    "PLANS",
    "ROUTE_SHARES",
    "TILINGS",
    "Family",
    "Geometry",
    "Gpu",
    "Plan",
    "Precision",
    "Schedule",
    "Tiling",
    "choose_plan",
    "chunk_rows",
    "launch_limit",
    "scratch_bytes",
    "scratch_regions",
    "tile_widths",
]
