"""The row counts that get a plan, and the largest that one launch can run."""

from collections.abc import Iterable
from math import ceil
from typing import NamedTuple

from dsv41_moe.adapter.settings import SWITCH
from dsv41_moe.kernels.refusal import Refusal

LADDER = (128, 256, 512, 1024, 2048, 4096)


class Fit(NamedTuple):
    capacities: list[int]
    dropped: list[int]

    @property
    def chunk(self) -> int:
        return self.capacities[-1]


def even_chunk(rows: int, launch_limit: int) -> int:
    """The least chunk that takes these rows in the fewest launches."""
    return ceil(rows / ceil(rows / launch_limit))


def default_ladder(max_tokens: int, gathered: int, launch_limit: int) -> list[int]:
    """It ends at the engine's token limit: a rung above that would only take scratch.

    For a layer that gets the tokens of several engines, it doubles on to the `gathered` limit.
    Each chunk reads the weights again, so where one launch cannot run the end, a rung divides it.
    """
    rungs = [*(rung for rung in LADDER if rung < max_tokens), max_tokens]
    while rungs[-1] < gathered:
        rungs.append(min(2 * rungs[-1], gathered))
    return [*rungs, even_chunk(rungs[-1], launch_limit)]


def fit(capacities: Iterable[int], launch_limit: int) -> Fit:
    """The capacities that one launch can run, and those that it cannot, each in order."""
    ordered = sorted(set(capacities))
    kept = [rows for rows in ordered if rows <= launch_limit]
    if not kept:
        raise Refusal(
            f"one launch can run {launch_limit} rows, and the least capacity is {ordered[0]}",
            "a capacity that one launch can run",
            f"raise {SWITCH}_SCRATCH_MB, or put a smaller size in {SWITCH}_LADDER",
        )
    return Fit(kept, ordered[len(kept) :])
