"""Whether a server may run on a GPU. One that the project has not run on must pass `tune`."""

from contextlib import suppress

from dsv41_moe.adapter.tuning import tables
from dsv41_moe.kernels.plans import Gpu
from dsv41_moe.kernels.plans.gpus import HOPPER
from dsv41_moe.kernels.refusal import Refusal


def needs_admission(gpu: Gpu) -> bool:
    return bool(gpu.families) and gpu.capability != HOPPER


def is_admitted(gpu: Gpu) -> bool:
    """Any layer's table will do, if these very kernels passed the exam on such a GPU."""
    if not needs_admission(gpu):
        return True
    wanted = tables.machine(gpu)
    for path in tables.table_folder().glob("*.json"):
        with suppress(Refusal):
            table = tables.read_table(path)
            if table.passed and table.key.machine == wanted:
                return True
    return False
