"""The whole benchmark: shapes compile side by side, and then take the GPU in turn."""

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.metadata import version
from statistics import geometric_mean
from threading import Barrier

import msgspec
import torch

from dsv41_moe.adapter import workload
from dsv41_moe.adapter.bench.race import ShapeResult, race
from dsv41_moe.adapter.drift.build import kernels_fingerprint
from dsv41_moe.adapter.engine import Engine
from dsv41_moe.adapter.process import run_apart
from dsv41_moe.adapter.settings import SWITCH, Settings
from dsv41_moe.kernels.moe import Refusal, has_kernels

ERROR_BOUNDS = {"fp8": 0.05, "bf16": 0.004}
MAX_ROWS = 65536


class BenchResult(msgspec.Struct, frozen=True):
    ok: bool
    """Our error is within its bound at every point."""
    gpu: str
    versions: dict[str, str]
    mean_ratio: float
    """Geometric, over all points."""
    shapes: list[ShapeResult]


@dataclass
class _Turn:
    """Entered once every process is ready, and by one at a time."""

    ready: Barrier
    lock: AbstractContextManager[object]

    def __enter__(self) -> None:
        self.ready.wait()
        self.lock.__enter__()

    def __exit__(self, *_: object) -> None:
        self.lock.__exit__(None, None, None)


def _require_possible(shapes: Sequence[str], rows: Sequence[int], settings: Settings) -> None:
    if unknown := [name for name in shapes if name not in workload.SHAPES]:
        raise Refusal(
            f"there is no shape {unknown[0]!r}", f"one of {', '.join(workload.SHAPES)}", "pick one"
        )
    if bad := [count for count in rows if not 1 <= count <= MAX_ROWS]:
        raise Refusal(f"the row count is {bad[0]}", f"1 to {MAX_ROWS}", "pick one in that range")
    if settings.backend == "reference":
        raise Refusal(
            f"{SWITCH}_BACKEND is reference", "the tuned kernels, to time them", "unset it"
        )
    if not has_kernels(torch.device("cuda")):
        raise Refusal(
            "this machine has no Hopper GPU",
            "an H100 or H200 to time the kernels on",
            "run the benchmark on one; `dsv41-moe demo` works without",
        )


def run_bench(
    engine: Engine,
    shapes: Sequence[str],
    rows: Sequence[int],
    settings: Settings,
    progress: Callable[[str], None],
) -> BenchResult:
    """Time the named shapes at the given row counts; all of the standard ones if none are given."""
    shapes, rows = list(dict.fromkeys(shapes or workload.SHAPES)), rows or workload.ROWS
    _require_possible(shapes, rows, settings)
    # The calls are captured in graphs, and in a server a graph's row count has a plan of its own.
    settings = msgspec.structs.replace(settings, ladder=settings.ladder or tuple(rows))
    environment = engine.environment(gpu=True) | {SWITCH: "0"}  # each race patches for itself
    progress("Loading and compiling both sets of kernels, which takes a minute or two")
    with multiprocessing.get_context("spawn").Manager() as manager:
        turn = _Turn(manager.Barrier(len(shapes)), manager.Lock())
        with ThreadPoolExecutor(len(shapes)) as threads:
            races = [
                threads.submit(run_apart, environment, race, engine, name, rows, settings, turn)
                for name in shapes
            ]
            try:
                for finished in as_completed(races):
                    progress(f"Timed {finished.result().shape}")
            finally:
                turn.ready.abort()  # after a failure, the others must not wait for it
    results = [finished.result() for finished in races]
    return BenchResult(
        ok=all(
            point.arms["ours"].error <= ERROR_BOUNDS[result.precision]
            for result in results
            for point in result.points
        ),
        gpu=torch.cuda.get_device_name(),
        versions={name: version(name) for name in ("dsv41-moe", engine.name, "torch", "triton")}
        | {"kernels": kernels_fingerprint()},
        mean_ratio=geometric_mean(point.ratio for result in results for point in result.points),
        shapes=results,
    )
