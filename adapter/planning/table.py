"""The plan of every row count: from the first entry of a table that matches, or built in."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import groupby, pairwise

from dsv41_moe.adapter.notation import BUILT_IN, Override
from dsv41_moe.kernels.plans import Geometry, Schedule, choose_plan


def assign_plans(
    geometry: Geometry, routed_experts: int, capacities: Sequence[int], table: Sequence[Override]
) -> list[Override]:
    """Runs of row counts from 1 to the last capacity, each with the name of its plan.

    The built-in choice is made for a capacity. An entry holds for just the rows that it names.
    """
    built_in = Schedule((rows, choose_plan(geometry, rows, routed_experts)) for rows in capacities)
    entries = [entry for entry in table if entry.top_k in (None, geometry.top_k)]
    edges = (rows for entry in entries for rows in (entry.first - 1, entry.last))
    ends = sorted({0, *capacities, *(rows for rows in edges if 0 < rows < built_in.chunk)})

    named, unnamed = dict[int, str](), ends[1:]
    for entry in entries:
        span = slice(bisect_left(unnamed, entry.first), bisect_right(unnamed, entry.last))
        named |= dict.fromkeys(unnamed[span], entry.plan)
        del unnamed[span]

    def plan_name(step: tuple[int, int]) -> str:
        name = named.get(step[1], BUILT_IN)
        return built_in.plan_for(step[1]).name if name == BUILT_IN else name

    runs = ((name, list(steps)) for name, steps in groupby(pairwise(ends), plan_name))
    return [Override(steps[0][0] + 1, steps[-1][1], name) for name, steps in runs]
