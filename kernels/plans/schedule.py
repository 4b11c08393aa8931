"""The plans that a layer has prepared, and how a batch is cut to fit them."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from dsv41_moe.kernels.plans.choice import Plan
from dsv41_moe.kernels.refusal import Refusal


class Piece(NamedTuple):
    start: int
    rows: int
    plan: Plan


class Schedule:
    """Built from pairs of a capacity and its plan. The largest capacity is the chunk."""

    def __init__(self, plans: Iterable[tuple[int, Plan]]) -> None:
        by_capacity = dict(plans)
        self.capacities = tuple(sorted(by_capacity))
        if min(self.capacities, default=0) < 1:
            raise Refusal(
                f"the capacities are {list(self.capacities)}",
                "at least one, each of a row or more",
                "give each plan its capacity",
            )
        self.plans = tuple(replace(by_capacity[rows], capacity=rows) for rows in self.capacities)
        self.chunk = self.capacities[-1]

    def plan_for(self, rows: int) -> Plan:
        """The plan of the least capacity that holds `rows`, which are at most the chunk."""
        return self.plans[bisect_left(self.capacities, rows)]

    def cut(self, rows: int) -> Iterator[Piece]:
        """Whole chunks, and then the rest."""
        for start in range(0, rows, self.chunk):
            size = min(self.chunk, rows - start)
            yield Piece(start, size, self.plan_for(size))
