"""Compile, side by side, every kernel that a layer's plans can launch."""

import gc
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import triton

from dsv41_moe.kernels.moe import checks
from dsv41_moe.kernels.moe.cache import wary_cache
from dsv41_moe.kernels.moe.call import Batch, PackedLayer
from dsv41_moe.kernels.moe.hopper import launch
from dsv41_moe.kernels.moe.keys import KeyGuard, LayerKey
from dsv41_moe.kernels.moe.selftest import self_test
from dsv41_moe.kernels.moe.stages.route import sort_ranges
from dsv41_moe.kernels.moe.submit import OPTIONS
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

    The GEMMs vary with the plan alone, and the other stages with the sort and the input types.
    """
    geometry, device = layer.geometry, layer.down.codes.device
    first, *others = dict.fromkeys(replace(plan, capacity=None) for plan in plans)
    sorts = sort_ranges(geometry.top_k, rows)
    cases = [(plan, 0, 1, torch.int32, torch.float32) for plan in others]
    cases += [(first, 0, 1, torch.int32, dtype) for dtype in checks.FLOATS]
    for (sort, counts), dtype in product(enumerate(sorts), checks.INDICES):
        # Triton would compile apart for a count of 1, and for a multiple of 16.
        for count in {counts[0], counts[: 16 - (counts[0] - 1) % 16][-1]}:
            cases.append((first, sort, count, dtype, torch.float32))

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


def _request(
    kernels: list[Any], kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any
) -> None:
    kernels.append(kernel.warmup(*args, grid=grid, **OPTIONS, **options))


@contextmanager
def _no_collection() -> Iterator[None]:
    """Python 3.11 and 3.12 can fail in `ast.parse` if a collection lets another thread into it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def compile_trials(layer: PackedLayer, calls: Iterable[Trial], buffers: Buffers) -> list[Trial]:
    """Compile the calls' kernels, and return the calls whose keys are new to the process."""
    requested: list[tuple[Trial, list[Any]]] = [(trial, []) for trial in calls]
    threads = ThreadPoolExecutor(min(_THREADS, len(os.sched_getaffinity(0))))
    with _no_collection(), threads, triton.AsyncCompileMode(threads):
        for trial, kernels in requested:
            launch.run(layer, trial.batch, buffers, trial.key.plan, partial(_request, kernels))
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
        launch.run(layer, batch, buffers, plan)

    with wary_cache():
        new = compile_trials(layer, trials(layer, plans, rows, expert_map, fault), buffers)
        for trial in new:
            run(layer, trial.batch, trial.key.plan)
    if new:
        self_test(layer, [*dict.fromkeys(t.key.plan for t in new)], new[0].batch, rows, run)
