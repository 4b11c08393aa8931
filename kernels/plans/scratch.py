"""How much scratch a call needs, and how many rows one launch can take."""

from bisect import bisect_right
from functools import lru_cache

from dsv41_moe.kernels.plans.geometry import Geometry
from dsv41_moe.kernels.refusal import Refusal

ALIGNMENT = 256
ROUTE_SHARES = 16
"""A large call's routes are counted in this many parts."""


def scratch_regions(geometry: Geometry, rows: int) -> dict[str, slice]:
    """Byte ranges of the buffers that `rows` tokens need; `workspace.Buffers` describes each."""
    routes = rows * geometry.top_k
    fp8 = geometry.precision == "fp8"
    sizes = {
        "counts": 4 * ROUTE_SHARES * geometry.experts,
        "route_experts": 4 * routes,
        "ranks": 4 * routes,
        "sorted_routes": 4 * routes,
        "tiles": 8 * routes,
        "header": 16,
        "progress": 4 * routes,
        "tokens_fp8": fp8 * rows * geometry.hidden,
        "token_scales": fp8 * 4 * rows,
        "activated": 2 * routes * geometry.intermediate,
        "activated_fp8": fp8 * routes * geometry.intermediate,
        "activated_scales": fp8 * 4 * routes,
        "partials": 2 * routes * geometry.hidden,
    }
    regions, start = {}, 0
    for name, size in sizes.items():
        regions[name] = slice(start, start + size)
        start += size + -size % ALIGNMENT
    return regions


def scratch_bytes(geometry: Geometry, rows: int) -> int:
    """The scratch that one launch of `rows` tokens needs."""
    return int(max(region.stop for region in scratch_regions(geometry, rows).values()))


def launch_limit(geometry: Geometry) -> int:
    """The most rows whose activations the kernels can index with 32 bits."""
    return (2**31 - 1) // (geometry.top_k * max(geometry.hidden, geometry.intermediate))


@lru_cache(maxsize=256)
def chunk_rows(geometry: Geometry, budget: int) -> int:
    """The most rows that one launch can take in `budget` bytes of scratch."""
    candidates = range(1, launch_limit(geometry) + 1)
    rows = bisect_right(candidates, budget, key=lambda rows: scratch_bytes(geometry, rows))
    if not rows:
        raise Refusal(
            f"the scratch is limited to {budget} bytes",
            f"{scratch_bytes(geometry, 1)} bytes for a single token",
            "raise the limit",
        )
    return rows
