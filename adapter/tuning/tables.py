"""Tuned tables in the user's cache, which ranks and later servers share."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal

import msgspec
import torch
from filelock import FileLock

from dsv41_moe.adapter.drift.build import kernels_fingerprint
from dsv41_moe.adapter.drift.inspection import triton_version
from dsv41_moe.adapter.files import cache_folder, read_json, write_json
from dsv41_moe.adapter.notation import Override
from dsv41_moe.adapter.tuning import shipped
from dsv41_moe.kernels.moe import Experts, LayerKey, Refusal
from dsv41_moe.kernels.plans import PLAN_NAMES

logger = logging.getLogger(__name__)


class TableKey(msgspec.Struct, frozen=True):
    """All that a race's result depends on. A GPU goes by what it is, and not by its name."""

    kernels: str
    triton: str
    capability: tuple[int, int]
    multiprocessors: int
    layer: LayerKey
    routed_experts: int


class TunedTable(msgspec.Struct, frozen=True):
    format: Literal[1]
    key: TableKey
    plans: list[Override]


def table_key(experts: Experts, expert_map: torch.Tensor | None, routed_experts: int) -> TableKey:
    gpu, layer = torch.cuda.get_device_properties(experts.device), experts.layer.key(expert_map)
    identity = (gpu.major, gpu.minor), gpu.multi_processor_count
    return TableKey(kernels_fingerprint(), triton_version(), *identity, layer, routed_experts)


def table_folder() -> Path:
    return cache_folder() / "tuned"


def table_path(key: TableKey) -> Path:
    name = hashlib.sha256(msgspec.json.encode(key)).hexdigest()[:16]
    return table_folder() / f"{name}.json"


def stored_table(key: TableKey) -> list[Override]:
    """Empty if there is none. A damaged table counts as none, since a plan changes only speed."""
    path = table_path(key)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises in a folder that is not ours)
        return []
    try:
        table = read_json(path, TunedTable, "a tuned table", "delete it")
    except Refusal as refusal:
        problem = refusal.found
    else:
        if table.key == key and all(entry.plan in PLAN_NAMES for entry in table.plans):
            return table.plans
        problem = f"{path} is for other kernels or another layer"
    logger.warning("dsv41-moe: ignoring a tuned table, since %s.", problem)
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
