"""The launches of a call, in order, and the short way to make them again."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import triton
from torch import is_tensor

from dsv41_moe.kernels.moe.call import Batch, PackedLayer
from dsv41_moe.kernels.moe.pipeline.gemm import gemm_step
from dsv41_moe.kernels.moe.stages.combine import combine_step
from dsv41_moe.kernels.moe.stages.quantize import requantize_step
from dsv41_moe.kernels.moe.stages.route import route_steps, sort_for
from dsv41_moe.kernels.moe.step import Step
from dsv41_moe.kernels.moe.workspace import Buffers
from dsv41_moe.kernels.plans import Plan
from dsv41_moe.kernels.refusal import Refusal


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
    """A step as Triton's C launcher takes it, which spares each call Triton's own Python."""

    launch: Callable[..., None]
    programs: Callable[[int], int]
    kernel: tuple[Any, ...]
    """What the launcher takes between the stream and the arguments."""
    arguments: list[Any]
    varying: list[tuple[int, str]]
    """The places among them of a batch's attributes."""


def _bind(step: Step, batch: Batch) -> Bound:
    """Tensors go by address, which spares a query of the driver and keeps no scratch alive."""
    compiled = step.compile(batch)
    launcher = compiled.run  # this loads the kernel, and so comes before its handle
    if launcher.global_scratch_size or launcher.profile_scratch_size or launcher.gsan_enabled:
        raise Refusal(
            f"Triton has instrumented {compiled.name}",
            "kernels that need no scratch of Triton's",
            "unset TRITON_INSTRUMENTATION_MODE, or use a profiler that does not rewrite kernels",
        )
    kernel = (
        compiled.function,
        launcher.launch_cooperative_grid,
        launcher.launch_pdl,
        compiled.packed_metadata,
        *(None,) * 5,  # a profiler's metadata and two hooks, and the two scratches
        launcher.arg_annotations,
        launcher.kernel_signature,
    )
    arguments = [each.data_ptr() if is_tensor(each) else each for each in step.arguments]
    varying = [(place, name) for place, name in enumerate(arguments) if isinstance(name, str)]
    return Bound(launcher.launch, step.programs, kernel, arguments, varying)


def run(bound: Iterable[Bound], batch: Batch) -> None:
    """Launch on the current stream."""
    rows, expert_map = batch.rows, batch.expert_map
    attributes = {
        "rows": rows,
        "tokens": batch.tokens.data_ptr(),
        "topk_ids": batch.topk_ids.data_ptr(),
        "topk_weights": batch.topk_weights.data_ptr(),
        "expert_map": None if expert_map is None else expert_map.data_ptr(),
        "map_size": batch.map_size,
        "out": batch.out.data_ptr(),
        "calls": batch.calls,
        "bad_id_word": batch.bad_id_word,
        # These may be in host memory, which can have another address on the device.
        "fault": batch.fault,
        "counters": batch.counters,
    }
    stream = triton.runtime.driver.active.get_current_stream(batch.tokens.get_device())
    for launch, programs, kernel, arguments, varying in bound:
        values = arguments.copy()
        for place, name in varying:
            values[place] = attributes[name]
        launch(programs(rows), 1, 1, stream, *kernel, values)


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
            bound = known[key] = [_bind(step, batch) for step in wanted]
        return bound

    def __call__(self, batch: Batch, buffers: Buffers, plan: Plan) -> None:
        run(self.bind(batch, buffers, plan), batch)
