"""Tuned tables in the user's cache, which ranks and later servers share."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
import torch
from filelock import FileLock

from dsv41_moe.adapter.drift.build import kernels_fingerprint
from dsv41_moe.adapter.drift.inspection import triton_version
from dsv41_moe.adapter.files import cache_folder, read_json, write_json
from dsv41_moe.adapter.notation import MAX_ENTRIES, Override
from dsv41_moe.adapter.tuning import shipped
from dsv41_moe.kernels.moe import Experts, LayerKey, Refusal
from dsv41_moe.kernels.moe.devices import gpu_of
from dsv41_moe.kernels.plans import Gpu

logger = logging.getLogger(__name__)


class Machine(NamedTuple):
    """A GPU, and the code that runs on it."""

    kernels: str
    triton: str
    capability: tuple[int, int]
    multiprocessors: int


class TableKey(msgspec.Struct, frozen=True):
    """All that a race's result depends on."""

    kernels: str
    triton: str
    capability: tuple[int, int]
    multiprocessors: int
    layer: LayerKey
    routed_experts: int

    @property
    def machine(self) -> Machine:
        return Machine(self.kernels, self.triton, self.capability, self.multiprocessors)


class TunedTable(msgspec.Struct, frozen=True, omit_defaults=True):
    format: Literal[1]
    key: TableKey
    plans: Annotated[list[Override], msgspec.Meta(max_length=MAX_ENTRIES)]
    passed: tuple[str, ...] = ()
    """The kernels' tests, if they were run. They admit the GPU."""

    def __post_init__(self) -> None:
        shipped.validate(self.plans)


def machine(gpu: Gpu) -> Machine:
    return Machine(kernels_fingerprint(), triton_version(), *gpu)


def table_key(experts: Experts, expert_map: torch.Tensor | None, routed_experts: int) -> TableKey:
    layer = experts.layer.key(expert_map)
    return TableKey(*machine(gpu_of(experts.device)), layer, routed_experts)


def table_folder() -> Path:
    return cache_folder() / "tuned"


def table_path(key: TableKey) -> Path:
    name = hashlib.sha256(msgspec.json.encode(key)).hexdigest()[:16]
    return table_folder() / f"{name}.json"


def read_table(path: Path) -> TunedTable:
    return read_json(path, TunedTable, "a tuned table", "delete it")


def stored_table(key: TableKey) -> list[Override]:
    """Empty if there is none. A damaged table counts as none, since a plan changes only speed."""
    path = table_path(key)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises in a folder that is not ours)
        return []
    try:
        table = read_table(path)
    except Refusal as refusal:
        problem = refusal.found
    else:
        if table.key == key:
            return table.plans
        problem = f"{path} is for other kernels or another layer"
    remedy = "Delete it, or run `dsv41-moe tune` again"
    logger.warning("dsv41-moe: ignoring a tuned table, since %s. %s.", problem, remedy)
    return []


def matched_on(key: TableKey) -> shipped.Match:
    """The part of a key that a shipped table must share."""
    return msgspec.convert(key, shipped.Match, from_attributes=True)


def known_table(key: TableKey) -> list[Override]:
    """The user's own table, or else the one that comes with the package."""
    return stored_table(key) or shipped.table(matched_on(key))


def tuned_table(key: TableKey, race: Callable[[], list[Override]]) -> list[Override]:
    """The stored table, or else the result of a race. One process races, and the others wait."""
    path = table_path(key)
    with ExitStack() as stack:
        with suppress(OSError):  # where no lock can be made, no table can be written
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        if plans := stored_table(key):
            return plans
        plans = race()
        try:
            write_json(path, TunedTable(1, key, plans))
        except OSError as error:
            logger.warning("dsv41-moe: a tuned table serves this process only: %s.", error)
        return plans
