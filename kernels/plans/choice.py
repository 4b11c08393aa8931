"""Which tile shapes run a call. Plans differ in speed alone: all give the same bits."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from dsv41_moe.kernels.plans.geometry import PANEL, Geometry, Precision
from dsv41_moe.kernels.refusal import Refusal

_NARROWEST_WGMMA = 8


def tile_widths(tokens: int) -> list[int]:
    """A tile for up to `tokens` is multiplied at the least of these that holds those it has.

    Each has code of its own. A fifth would make the widest GEMM up to 6% slower.
    """
    return sorted({max(tokens >> halvings, _NARROWEST_WGMMA) for halvings in range(4)})


class Tiling(NamedTuple):
    """How the programs of one GEMM are built."""

    consumers: int
    """Warpgroups that multiply."""
    share: int
    """Panels of 64 weight rows that each takes."""
    depth: int
    """Columns of one step: a power of two from 64."""
    piece: int
    """Groups of 32 columns that are decoded at once: a power of two."""
    resident: int = 1
    """Programs on a multiprocessor."""
    run: int = 1
    """Jobs that a program draws at once."""
    dealt: int = 0
    """The percentage of jobs that is dealt out evenly before any is drawn."""
    stages: int = 12
    """The most steps in shared memory."""
    registers: int = 0
    """Of a consumer's thread, where it must have fewer than it could use."""


@dataclass(frozen=True)
class Plan:
    """The launches of one call."""

    name: str
    tokens: int
    """The most tokens of one expert in a tile: 1, or a power of two from 8 to 128."""
    gate_up: Tiling
    down: Tiling
    capacity: int | None = None
    """The most rows that it was prepared for, if it is in a schedule."""

    @property
    def sorts(self) -> bool:
        """Tiles of one token need no sort, and the GEMMs then route and quantise for themselves."""
        return self.tokens > 1

    def admit(self, rows: int) -> None:
        if self.capacity is not None and rows > self.capacity:
            raise Refusal(
                f"plan {self.name} was handed {rows} rows",
                f"at most its capacity of {self.capacity}",
                "pass its schedule, which cuts a batch to fit",
            )


# Under t1a the first GEMM takes over half of the shared memory. So it has one program on a
# multiprocessor, and the second GEMM's can be there early.
_PLANS: dict[Precision, tuple[Plan, ...]] = {
    "fp8": (
        Plan("t1a", 1, Tiling(1, 1, 512, 8, stages=6), Tiling(2, 1, 256, 4, resident=2)),
        Plan("t1b", 1, Tiling(1, 1, 256, 4, resident=3), Tiling(1, 8, 64, 2, resident=3)),
        Plan("t8a", 8, Tiling(1, 1, 256, 4, resident=3), Tiling(1, 2, 256, 4, resident=3)),
        Plan(
            "t8b", 8, Tiling(1, 1, 512, 4, resident=3), Tiling(1, 2, 256, 4, resident=3, dealt=50)
        ),
        Plan(
            "t16", 16, Tiling(2, 1, 256, 4, resident=2), Tiling(2, 2, 128, 2, resident=2, dealt=50)
        ),
        Plan(
            "t32",
            32,
            Tiling(2, 1, 256, 4, resident=2),
            Tiling(1, 3, 128, 2, resident=3, run=2, dealt=50),
        ),
        Plan(
            "t64",
            64,
            Tiling(2, 1, 256, 2, resident=2),
            Tiling(1, 3, 128, 2, resident=2, run=2, dealt=50),
        ),
        Plan("t128", 128, Tiling(3, 1, 256, 2), Tiling(2, 2, 128, 2, run=2, dealt=60)),
    ),
    "bf16": (
        Plan("t1a", 1, Tiling(3, 1, 256, 4, stages=5), Tiling(1, 1, 256, 4, resident=2, stages=6)),
        Plan("t1b", 1, Tiling(3, 1, 256, 2, resident=2), Tiling(1, 1, 256, 2, resident=4)),
        Plan("t8a", 8, Tiling(1, 2, 256, 2, resident=3), Tiling(1, 2, 256, 2, resident=3)),
        Plan("t8b", 8, Tiling(1, 3, 256, 2, resident=3), Tiling(1, 2, 256, 2, resident=4)),
        Plan("t16", 16, Tiling(1, 3, 128, 2, resident=3), Tiling(1, 2, 256, 2, resident=3)),
        Plan("t32", 32, Tiling(1, 3, 128, 2, resident=3), Tiling(1, 3, 128, 2, resident=3)),
        Plan("t64", 64, Tiling(1, 3, 128, 2, resident=2), Tiling(1, 3, 128, 2, resident=2)),
        Plan("t128", 128, Tiling(3, 1, 128, 4), Tiling(3, 1, 128, 4)),
    ),
}
PLAN_NAMES = tuple(plan.name for plan in _PLANS["fp8"])
"""The same in each precision, since one model can have layers in both."""

# The most that each plan is chosen for, as the mean number of tokens for an expert. Tiles are
# far wider than that, since routing is skewed. A plan that is not here needs a table.
_LOADS: dict[Precision, dict[str, float]] = {
    "fp8": {"t8a": 0.15, "t8b": 0.3, "t16": 0.6, "t32": 1.6, "t64": 40, "t128": inf},
    "bf16": {"t8a": 0.3, "t16": 1.6, "t32": 12, "t64": 60, "t128": inf},
}
_LEAST_PANELS: dict[Precision, int] = {"fp8": 264, "bf16": 100}
"""Full tiles must leave the first GEMM this many panels to multiply, or multiprocessors idle."""


def all_plans(geometry: Geometry) -> tuple[Plan, ...]:
    """Every plan that can run this layer."""
    return _PLANS[geometry.precision]


def named_plan(geometry: Geometry, name: str) -> Plan:
    return all_plans(geometry)[PLAN_NAMES.index(name)]


def _worth_sorting(geometry: Geometry, rows: int, load: float) -> bool:
    """Unsorted rows read an expert that they share once each. That is cheap while L2 holds it."""
    weights = rows * geometry.top_k * 3 * geometry.hidden * geometry.intermediate
    return rows > 4 or (rows > 2 and (load > 0.3 or weights > 100e6))


def choose_plan(geometry: Geometry, rows: int, routed_experts: int | None = None) -> Plan:
    """The built-in choice for `rows` tokens, whose routes go to `routed_experts` on all devices."""
    load = rows * geometry.top_k / (routed_experts or geometry.experts)
    if not _worth_sorting(geometry, rows, load):
        return named_plan(geometry, "t1a")
    # The busiest rank sets the pace, and it may get every route.
    panels = rows * geometry.top_k * 2 * geometry.intermediate / PANEL
    widest = max(_NARROWEST_WGMMA, panels / _LEAST_PANELS[geometry.precision])
    loads = _LOADS[geometry.precision]
    fitting = [plan for plan in all_plans(geometry) if plan.name in loads and plan.tokens <= widest]
    return next((plan for plan in fitting if load <= loads[plan.name]), fitting[-1])
