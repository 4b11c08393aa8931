"""Compile, side by side, every kernel that a layer's plans can launch."""

import gc
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch
import triton

from dsv41_moe.kernels.moe import checks
from dsv41_moe.kernels.moe.cache import wary_cache
from dsv41_moe.kernels.moe.call import Batch, PackedLayer
from dsv41_moe.kernels.moe.keys import KeyGuard, LayerKey
from dsv41_moe.kernels.moe.pipeline import launch
from dsv41_moe.kernels.moe.selftest import self_test
from dsv41_moe.kernels.moe.stages.route import sort_ranges
from dsv41_moe.kernels.moe.workspace import Buffers
from dsv41_moe.kernels.plans import Plan

GUARD = KeyGuard()
"""One for the process, as Triton's own cache is."""
_THREADS = 8
"""Triton's front end holds the GIL for a quarter of the time, so more would only wait."""


class CallKey(NamedTuple):
    """Calls with one key launch the same kernels, whatever their rows and grids."""

    layer: LayerKey
    device: torch.device
    plan: Plan
    sort: int
    id_dtype: torch.dtype
    weight_dtype: torch.dtype


class Trial(NamedTuple):
    key: CallKey
    batch: Batch


def trials(
    layer: PackedLayer,
    plans: Iterable[Plan],
    rows: int,
    expert_map: torch.Tensor | None,
    fault: torch.Tensor,
) -> Iterator[Trial]:
    """Calls that route nothing, and between them launch all that a call of up to `rows` can.

    Routing varies with the sort and the type of ids, and the sum with both input types. The GEMMs
    vary with the plan, and with the type of ids where it does not sort.
    """
    geometry, device = layer.geometry, layer.down.codes.device
    distinct = list(dict.fromkeys(replace(plan, capacity=None) for plan in plans))
    cases = [(distinct[0], 0, 1, *types) for types in product(checks.INDICES, checks.FLOATS)]
    for plan, dtype in product(distinct, checks.INDICES):
        ranges = sort_ranges(geometry.top_k, rows if plan.sorts else 1)
        cases += [(plan, sort, each[0], dtype, torch.float32) for sort, each in enumerate(ranges)]

    most = max(count for _, _, count, _, _ in cases)
    tokens = torch.zeros(most, geometry.hidden, dtype=torch.bfloat16, device=device)
    routes = {
        dtype: tokens.new_full((most, geometry.top_k), -1, dtype=dtype)
        for dtype in (*checks.INDICES, *checks.FLOATS)
    }
    key, out = layer.key(expert_map), torch.empty_like(tokens)
    words = fault, torch.zeros(2, dtype=torch.int64, device=device)  # a trial is not counted
    for plan, sort, count, id_dtype, weight_dtype in cases:
        batch = Batch(tokens, routes[id_dtype], routes[weight_dtype], expert_map, out, *words)
        yield Trial(CallKey(key, device, plan, sort, id_dtype, weight_dtype), batch.chunk(0, count))


def _baked(kernels: Iterable[Any]) -> dict[str, object]:
    """What Triton made part of each kernel of a call, by its own account."""
    values: dict[str, object] = {}
    for index, requested in enumerate(kernels):
        kernel = requested.result() if isinstance(requested, triton.FutureKernel) else requested
        source, prefix = kernel.src, f"launch {index} ({kernel.name})"
        values[f"{prefix} warps"] = kernel.metadata.num_warps
        for position, (name, kind) in enumerate(source.signature.items()):
            hints = source.attrs.get((position,))
            values[f"{prefix} {name}"] = source.constants.get((position,), (kind, hints))
    return values


def _request(layer: PackedLayer, trial: Trial, buffers: Buffers) -> list[Any]:
    steps = launch.steps(layer, buffers, trial.key.plan, trial.batch.rows)
    return [step.compile(trial.batch) for step in steps]


@contextmanager
def _no_collection() -> Iterator[None]:
    """Python 3.12 can fail in `ast.parse` if a collection lets another thread into it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def compile_trials(layer: PackedLayer, calls: Iterable[Trial], buffers: Buffers) -> list[Trial]:
    """Compile the calls' kernels, and return the calls whose keys are new to the process."""
    threads = ThreadPoolExecutor(min(_THREADS, len(os.sched_getaffinity(0))))
    with _no_collection(), threads, triton.AsyncCompileMode(threads):
        requested = [(trial, _request(layer, trial, buffers)) for trial in calls]
    return [trial for trial, kernels in requested if GUARD.admit(trial.key, _baked(kernels))]


def warm(
    layer: PackedLayer,
    plans: Iterable[Plan],
    rows: int,
    expert_map: torch.Tensor | None,
    fault: torch.Tensor,
    buffers: Buffers,
) -> None:
    """Compile, load and test the kernels that are new to the process."""

    def run(layer: PackedLayer, batch: Batch, plan: Plan) -> None:
        launch.Launcher(layer)(batch, buffers, plan)

    with wary_cache():
        new = compile_trials(layer, trials(layer, plans, rows, expert_map, fault), buffers)
        for trial in new:
            run(layer, trial.batch, trial.key.plan)
    if new:
        self_test(layer, [*dict.fromkeys(t.key.plan for t in new)], new[0].batch, rows, run)
