"""Which tile shapes run a call. Plans differ in speed alone: all give the same bits."""

from dataclasses import dataclass
from math import inf

from dsv41_moe.kernels.plans.geometry import PANEL, Geometry, Precision
from dsv41_moe.kernels.refusal import Refusal

_NARROWEST = 8


def tile_widths(tokens: int) -> list[int]:
    """A tile for up to `tokens` is multiplied at the least of these that holds those it has.

    Each has code of its own. A fifth would make the widest GEMM up to 6% slower.
    """
    return sorted({max(tokens >> halvings, _NARROWEST) for halvings in range(4)})


@dataclass(frozen=True)
class Plan:
    """The launches of one call."""

    name: str
    tokens: int
    """The most tokens of one expert in a tile: 1, or a power of two from 8 to 128."""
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


_TOKENS = {"t1a": 1, "t1b": 1, "t8a": 8, "t8b": 8, "t16": 16, "t32": 32, "t64": 64, "t128": 128}
PLANS = {name: Plan(name, tokens) for name, tokens in _TOKENS.items()}
"""Each can run any layer. `tilings.TILINGS` says how."""

# The most that each plan is chosen for, as the mean number of tokens for an expert. Tiles are
# far wider than that, since routing is skewed. A plan that is not here needs a table.
_LOADS: dict[Precision, dict[str, float]] = {
    "fp8": {"t8a": 0.15, "t8b": 0.3, "t16": 0.6, "t32": 1.6, "t64": 40, "t128": inf},
    "bf16": {"t8a": 0.3, "t16": 1.6, "t32": 12, "t64": 60, "t128": inf},
}
_LEAST_PANELS: dict[Precision, int] = {"fp8": 264, "bf16": 100}
"""Full tiles must leave the first GEMM this many panels to multiply, or multiprocessors idle."""


def _worth_sorting(geometry: Geometry, rows: int, load: float) -> bool:
    """Unsorted rows read an expert that they share once each. That is cheap while L2 holds it."""
    weights = rows * geometry.top_k * 3 * geometry.hidden * geometry.intermediate
    return rows > 4 or (rows > 2 and (load > 0.3 or weights > 100e6))


def choose_plan(geometry: Geometry, rows: int, routed_experts: int | None = None) -> Plan:
    """The built-in choice for `rows` tokens, whose routes go to `routed_experts` on all devices."""
    load = rows * geometry.top_k / (routed_experts or geometry.experts)
    if not _worth_sorting(geometry, rows, load):
        return PLANS["t1a"]
    # The busiest rank sets the pace, and it may get every route.
    panels = rows * geometry.top_k * 2 * geometry.intermediate / PANEL
    widest = max(_NARROWEST, panels / _LEAST_PANELS[geometry.precision])
    loads = _LOADS[geometry.precision]
    fitting = [PLANS[name] for name in loads if PLANS[name].tokens <= widest]
    return next((plan for plan in fitting if load <= loads[plan.name]), fitting[-1])
