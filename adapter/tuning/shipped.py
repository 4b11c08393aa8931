"""Tuned tables that come with the package. Reading them needs no torch.

They outlive the kernels and the Triton that they were raced on, so only a part of a key counts.
"""

import logging
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

from dsv41_moe.adapter.files import read_json
from dsv41_moe.adapter.notation import Override
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.kernels.plans import PLANS, Family, Geometry
from dsv41_moe.kernels.refusal import Refusal

logger = logging.getLogger(__name__)

FOLDER = Path(__file__).with_name("shipped_tables")
USUAL_GPU = (9, 0), 132
"""The capability and the multiprocessors of an H100 SXM and of an H200."""


class Layer(msgspec.Struct, frozen=True):
    """The fields of a `LayerKey` that matter to speed."""

    geometry: Geometry
    gate_up_bias: str
    down_bias: str
    expert_map: str
    family: Family = "hopper"


class Match(msgspec.Struct, frozen=True):
    capability: tuple[int, int]
    multiprocessors: int
    layer: Layer
    routed_experts: int

    def file_name(self) -> str:
        geometry = self.layer.geometry
        parts = (
            "sm{}{}".format(*self.capability),
            self.multiprocessors,
            self.layer.family != "hopper" and self.layer.family,
            f"{geometry.experts}x{geometry.hidden}x{geometry.intermediate}",
            f"k{geometry.top_k}",
            geometry.precision,
            self.layer.down_bias and "biased",
            self.layer.expert_map and f"of{self.routed_experts}",
        )
        return "-".join(str(part) for part in parts if part) + ".json"


def validate(plans: Iterable[Override]) -> None:
    for entry in plans:
        if entry.plan not in PLANS:
            raise ValueError(f"it names the unknown plan {entry.plan!r}")
        if not 1 <= entry.first <= entry.last:
            raise ValueError(f"it has a plan for the rows {entry.first} to {entry.last}")


class _Table(msgspec.Struct, frozen=True):
    format: Literal[1]
    key: Match
    plans: list[Override]

    def __post_init__(self) -> None:
        validate(self.plans)


def served_layer(geometry: Geometry, settings: Settings, *, biased: bool, mapped: bool) -> Layer:
    """With the types that both engines give biases and an expert map, on the usual GPU."""
    bias = "torch.bfloat16" if biased else ""
    family: Family = "mma" if settings.backend == "mma" else "hopper"
    return Layer(geometry, bias, bias, "torch.int32" if mapped else "", family)


def read(path: Path) -> tuple[Match, list[Override]]:
    required, remedy = "a tuned table for these kernels", "write it again with `dsv41-moe tune`"
    found = read_json(path, _Table, required, remedy)
    return found.key, found.plans


@cache
def _tables(folder: Path) -> dict[Match, list[Override]]:
    tables = []
    for path in sorted(folder.glob("*.json")):
        try:
            tables.append(read(path))
        except Refusal as refusal:
            logger.warning("dsv41-moe: ignoring a shipped table, since %s.", refusal.found)
    return dict(tables)


def table(match: Match) -> list[Override]:
    """Empty if there is none."""
    return _tables(FOLDER).get(match, [])
