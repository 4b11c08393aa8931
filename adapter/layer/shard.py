"""A rank's share of a layer's intermediate columns."""

from collections.abc import Iterator
from typing import NamedTuple

from dsv41_moe.adapter.layer.obstacles import Obstacle
from dsv41_moe.kernels.plans import GROUP


class Shard(NamedTuple):
    """gpt-oss's loaders split by whole groups, and leave zeros to end the last shards."""

    columns: int
    """Of an even split."""
    rank: int
    ranks: int

    @property
    def padded(self) -> int:
        return self.columns + -self.columns % GROUP

    @property
    def is_all_padding(self) -> bool:
        return self.padded * self.rank >= self.columns * self.ranks

    def split_groups(self) -> Iterator[Obstacle]:
        """For a loader that splits MXFP4 evenly, whatever its groups."""
        columns, _, ranks = self
        if columns % GROUP:
            yield Obstacle(
                f"{ranks} ranks get {columns} of its {ranks * columns} intermediate columns each",
                f"a multiple of {GROUP} on each rank",
                "choose another --tensor-parallel-size",
            )
