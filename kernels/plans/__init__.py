"""Plans, launch limits and scratch sizes: plain arithmetic, with no torch or Triton."""

from dsv41_moe.kernels.plans.choice import Plan, Tiling, all_plans, choose_plan
from dsv41_moe.kernels.plans.geometry import GROUP, PANEL, Geometry, Precision
from dsv41_moe.kernels.plans.scratch import (
    chunk_rows,
    launch_limit,
    scratch_bytes,
    scratch_regions,
)

__all__ = [
    "GROUP",
    "PANEL",
    "Geometry",
    "Plan",
    "Precision",
    "Tiling",
    "all_plans",
    "choose_plan",
    "chunk_rows",
    "launch_limit",
    "scratch_bytes",
    "scratch_regions",
]
