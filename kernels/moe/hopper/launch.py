"""The launches of a call, in order, and the short way to make them again."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import triton
from torch import is_tensor

from dsv41_moe.kernels.moe.call import Batch, PackedLayer
from dsv41_moe.kernels.moe.hopper.gemm import gemm_step
from dsv41_moe.kernels.moe.stages.combine import combine_step
from dsv41_moe.kernels.moe.stages.quantize import requantize_step
from dsv41_moe.kernels.moe.stages.route import route_steps, sort_for
from dsv41_moe.kernels.moe.step import Grid, Step
from dsv41_moe.kernels.moe.workspace import Buffers
from dsv41_moe.kernels.plans import Plan


def steps(layer: PackedLayer, buffers: Buffers, plan: Plan, rows: int) -> list[Step]:
    """They serve every row count that routing sorts as it does `rows`."""
    geometry = layer.geometry
    first, second = (gemm_step(layer, buffers, plan, gated=gated) for gated in (True, False))
    if not plan.sorts:
        return [first, second, combine_step(geometry, buffers)]
    return [
        *route_steps(geometry, buffers, plan.tokens, sort_for(rows * geometry.top_k)),
        first,
        *([requantize_step(geometry, buffers)] if geometry.precision == "fp8" else []),
        second,
        combine_step(geometry, buffers),
    ]


class Bound(NamedTuple):
    """A step with its kernel found, which takes Triton longer than the launch itself."""

    launch: Callable[..., None]
    grid: Callable[[int], Grid]
    arguments: list[Any]
    varying: list[tuple[int, str]]
    """The places among them of a batch's attributes."""


def _bind(step: Step, batch: Batch, buffers: Buffers) -> Bound:
    """Scratch goes by address, which spares a query of the driver and keeps nothing alive."""
    addresses = {id(view): view.data_ptr() for view in vars(buffers).values() if is_tensor(view)}
    kernel = step.compile(batch)
    launch = kernel.run  # this loads the kernel, and so comes before its handle
    arguments = [kernel.function, kernel.packed_metadata, None, None, None]  # no profiler's hooks
    arguments += [addresses.get(id(value), value) for value in step.arguments]
    varying = [(place, name) for place, name in enumerate(arguments) if isinstance(name, str)]
    return Bound(launch, step.grid, arguments, varying)


def run(bound: Iterable[Bound], batch: Batch) -> None:
    """Launch on the current stream."""
    rows = batch.rows
    stream = triton.runtime.driver.active.get_current_stream(batch.tokens.get_device())
    for launch, grid, arguments, varying in bound:
        values = arguments.copy()
        for place, name in varying:
            values[place] = getattr(batch, name)
        launch(*grid(rows), 1, stream, *values)


class Launcher:
    """Runs one layer's calls. Its device must be the current one."""

    def __init__(self, layer: PackedLayer) -> None:
        self.layer = layer
        self._bound: WeakKeyDictionary[Buffers, dict[Hashable, list[Bound]]] = WeakKeyDictionary()

    def bind(self, batch: Batch, buffers: Buffers, plan: Plan) -> list[Bound]:
        """Kernels are specialised on a batch's types and promised alignment, and no more."""
        key = (
            plan,
            sort_for(batch.rows * self.layer.geometry.top_k),
            batch.topk_ids.dtype,
            batch.topk_weights.dtype,
            None if batch.expert_map is None else batch.expert_map.dtype,
            batch.counters is None,
        )
        known = self._bound.setdefault(buffers, {})
        if (bound := known.get(key)) is None:
            wanted = steps(self.layer, buffers, plan, batch.rows)
            bound = known[key] = [_bind(step, batch, buffers) for step in wanted]
        return bound

    def __call__(self, batch: Batch, buffers: Buffers, plan: Plan) -> None:
        run(self.bind(batch, buffers, plan), batch)
