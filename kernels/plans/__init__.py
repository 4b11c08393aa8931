"""Plans, launch limits and scratch sizes: plain arithmetic, with no torch or Triton."""

from dsv41_moe.kernels.plans.choice import (
    PLAN_NAMES,
    Plan,
    Tiling,
    all_plans,
    choose_plan,
    named_plan,
    tile_widths,
)
from dsv41_moe.kernels.plans.geometry import GROUP, PANEL, Geometry, Precision
from dsv41_moe.kernels.plans.schedule import Schedule
from dsv41_moe.kernels.plans.scratch import (
    ROUTE_SHARES,
    chunk_rows,
    launch_limit,
    scratch_bytes,
    scratch_regions,
)

__all__ = [
    "GROUP",
    "PANEL",
    "PLAN_NAMES",
    "ROUTE_SHARES",
    "Geometry",
    "Plan",
    "Precision",
    "Schedule",
    "Tiling",
    "all_plans",
    "choose_plan",
    "chunk_rows",
    "launch_limit",
    "named_plan",
    "scratch_bytes",
    "scratch_regions",
    "tile_widths",
]
