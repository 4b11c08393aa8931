"""The layer that callers hold: it checks a call, cuts it into chunks and hands it to a backend."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from functools import cached_property
from typing import Literal, Self

import torch

from dsv41_moe.kernels.moe import checks, reference
from dsv41_moe.kernels.moe.activation import Activation
from dsv41_moe.kernels.moe.call import Batch, PackedLayer, Stages
from dsv41_moe.kernels.moe.checkpoint import Checkpoint
from dsv41_moe.kernels.moe.devices import Backend, choose_backend, narrow_precision
from dsv41_moe.kernels.moe.layout import Projection
from dsv41_moe.kernels.moe.workspace import Buffers, Workspace
from dsv41_moe.kernels.plans import PLANS, Plan, Precision, Schedule, choose_plan, chunk_rows
from dsv41_moe.kernels.refusal import Refusal

_SWIGLU = Activation()


class Experts:
    """The routed experts of one layer. Build it with `from_mxfp4`.

    The device adds each call and its rows to `counters`, in a CUDA graph's replays too, and writes
    `tag` into the fault word beside a fault's code. An owner may set both before it captures a
    graph, the counters to two int64 of page-locked host memory.
    """

    def __init__(self, layer: PackedLayer, backend: Backend | Literal["auto"] = "auto") -> None:
        self.geometry = layer.geometry
        self.precision = layer.geometry.precision
        self.device = layer.down.codes.device
        self.backend = choose_backend(backend, self.device)
        self.layer = layer if self.backend == "reference" else replace(layer, family=self.backend)
        self.workspace = Workspace(self.device)
        self.tag = 0
        with torch.inference_mode(False):  # so that calls in either mode may write to it
            self.counters = torch.zeros(2, dtype=torch.int64, device=self.device)

    @classmethod
    def from_mxfp4(
        cls,
        w13: torch.Tensor,
        w13_scale: torch.Tensor,
        w2: torch.Tensor,
        w2_scale: torch.Tensor,
        *,
        top_k: int,
        activation: Activation = _SWIGLU,
        precision: Precision | Literal["auto"] = "auto",
        w13_bias: torch.Tensor | None = None,
        w2_bias: torch.Tensor | None = None,
        interleaved: bool = False,
        backend: Backend | Literal["auto"] = "auto",
    ) -> Self:
        """Convert a checkpoint's tensors in place. A refusal leaves them as they were.

        Args:
            w13: uint8 [E, 2N, K/2]: N gate rows and then N up rows, or in turns if `interleaved`.
            w13_scale: uint8 [E, 2N, K/32].
            w2: uint8 [E, K, N/2].
            w2_scale: uint8 [E, K, N/32].
            precision: of the activations. `auto` is FP8 if the GPU has it and no weight rounds.
            backend: `auto` is the tuned kernels for CUDA tensors, and the reference on the CPU.
        """
        checkpoint = Checkpoint(
            w13, w13_scale, w2, w2_scale, w13_bias, w2_bias, top_k=top_k, interleaved=interleaved
        )
        return cls.from_checkpoint(checkpoint, activation, precision, backend)

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Checkpoint,
        activation: Activation,
        precision: Precision | Literal["auto"],
        backend: Backend | Literal["auto"],
    ) -> Self:
        """`from_mxfp4`, for a caller that first had to ask the weights which precision fits."""
        backend = choose_backend(backend, checkpoint.device)
        precision = narrow_precision(precision, backend, checkpoint.device)
        geometry = replace(checkpoint.geometry, precision=checkpoint.resolve(precision))
        gate_up, down = checkpoint.pack(geometry.precision)
        return cls(PackedLayer(geometry, activation, gate_up, down), backend)

    def tensors(self) -> dict[str, torch.Tensor]:
        """The packed tensors, for an engine to own: all contiguous, with experts first."""
        return {
            f"{prefix}_{field.name}": tensor
            for prefix, projection in (("w13", self.layer.gate_up), ("w2", self.layer.down))
            for field in fields(Projection)
            if (tensor := getattr(projection, field.name)) is not None
        }

    def with_tensors(self, tensors: Mapping[str, torch.Tensor]) -> Self:
        """The same layer around other storage for its `tensors()`, which is not copied."""
        projections: dict[str, dict[str, torch.Tensor]] = {"w13": {}, "w2": {}}
        device = next(iter(tensors.values()), self).device
        for name, packed in self.tensors().items():
            if name not in tensors or not checks.is_dense(tensors[name]):
                raise Refusal(
                    f"{name} is missing, strided or unaligned",
                    "every entry of tensors(), contiguous and aligned to 16 bytes",
                    "pass a contiguous copy of each",
                )
            checks.require(name, tensors[name], (packed.dtype,), packed.shape, device)
            prefix, field = name.split("_")
            projections[prefix][field] = tensors[name]
        gate_up, down = (Projection(**parts) for parts in projections.values())
        backend = self.backend if device == self.device else "auto"
        return type(self)(replace(self.layer, gate_up=gate_up, down=down), backend)

    def __call__(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        expert_map: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        workspace: Workspace | None = None,
        *,
        plan: Plan | Schedule | None = None,
    ) -> torch.Tensor:
        """For each row of x, the weighted sum of its experts' outputs.

        Args:
            x: bf16 [M, K].
            topk_ids: int32 or int64 [M, top_k]. An id of -1 adds nothing.
            topk_weights: float [M, top_k].
            expert_map: for each id, its expert on this device, or -1.
            out: bf16 [M, K], to hold the result.
            workspace: scratch to use in place of this layer's own.
            plan: tile shapes to use in place of the built-in choice, or a schedule of them.
        """
        workspace = workspace or self.workspace
        self._check(x, topk_ids, topk_weights, expert_map, out, workspace)
        if out is None:
            out = torch.empty_like(x, memory_format=torch.contiguous_format)
        if not x.shape[0]:
            return out
        batch = self._batch(x, topk_ids, topk_weights, expert_map, out, workspace)
        if self.backend == "reference" or torch.cuda.current_device() == self.device.index:
            self._run(batch, workspace, plan)
        else:
            with torch.cuda.device(self.device):
                self._run(batch, workspace, plan)
        return out if batch.out is out else out.copy_(batch.out)

    def trace(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        expert_map: torch.Tensor | None = None,
        *,
        plan: Plan | None = None,
    ) -> Stages:
        """What each stage makes of a call of one chunk. It is not counted, and waits."""
        workspace = Workspace(self.device)
        self._check(x, topk_ids, topk_weights, expert_map, None, workspace)
        most = chunk_rows(self.geometry, workspace.limit)
        if not 0 < len(x) <= most:
            raise Refusal(f"x has {len(x)} rows", f"1 to {most} for a trace", "trace a slice")
        batch = self._batch(x, topk_ids, topk_weights, expert_map, x.new_empty(x.shape), workspace)
        batch = batch._replace(counters=torch.zeros_like(self.counters, device=self.device))
        if self.backend == "reference":
            return reference.run(self.layer, batch)
        from dsv41_moe.kernels.moe.pipeline import readback

        with torch.cuda.device(self.device):
            buffers = workspace.reserve(self.geometry, len(x))
            plan = plan or self._plan(batch)
            if not plan.sorts:  # its stages leave nothing to read
                plan = next(each for each in PLANS.values() if each.sorts)
            self._launcher(batch, buffers, plan)
            return readback.read_stages(self.geometry, batch, buffers)

    def warm(
        self,
        rows: int,
        workspace: Workspace,
        expert_map: torch.Tensor | None = None,
        plans: Iterable[Plan] = (),
    ) -> None:
        """Reserve scratch for `rows` tokens, and compile and test each kernel that a call needs.

        That is a call on one of `plans`, or on any plan if none are given.
        """
        rows = max(rows, 1)
        buffers = workspace.reserve(self.geometry, rows)
        if self.backend == "reference":
            return
        from dsv41_moe.kernels.moe import warmup

        plans, rows = tuple(plans) or tuple(PLANS.values()), min(rows, buffers.rows)
        with torch.cuda.device(self.device):
            warmup.warm(self.layer, plans, rows, expert_map, workspace.fault, buffers)

    @cached_property
    def _launcher(self) -> Callable[[Batch, Buffers, Plan], None]:
        from dsv41_moe.kernels.moe.pipeline.launch import Launcher  # only a GPU needs Triton

        return Launcher(self.layer)

    def _batch(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        expert_map: torch.Tensor | None,
        out: torch.Tensor,
        workspace: Workspace,
    ) -> Batch:
        return Batch(
            checks.dense(x),
            topk_ids.contiguous(),
            topk_weights.contiguous(),
            None if expert_map is None else expert_map.contiguous(),
            out if checks.is_dense(out) else x.new_empty(x.shape),
            workspace.fault,
            self.counters,
            self.tag,
        )

    def _plan(self, batch: Batch) -> Plan:
        return choose_plan(self.geometry, batch.rows, batch.map_size)

    def _run(self, batch: Batch, workspace: Workspace, plan: Plan | Schedule | None) -> None:
        rows = batch.rows
        if isinstance(plan, Schedule):
            if rows > plan.chunk:
                for piece in plan.cut(rows):
                    self._run(batch.chunk(piece.start, piece.rows), workspace, piece.plan)
                return
            plan = plan.plan_for(rows)
        elif plan is not None:
            plan.admit(rows)
        if self.backend == "reference":
            reference.run(self.layer, batch)
            return
        buffers = workspace.reserve(self.geometry, rows)
        for start in range(0, rows, buffers.rows):
            chunk = batch.chunk(start, buffers.rows)
            self._launcher(chunk, buffers, plan or self._plan(chunk))

    def _check(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        expert_map: torch.Tensor | None,
        out: torch.Tensor | None,
        workspace: Workspace,
    ) -> None:
        device = self.device
        rows = x.shape[0] if x.ndim == 2 else None
        checks.require("x", x, (torch.bfloat16,), (rows, self.geometry.hidden), device)
        routes = (rows, self.geometry.top_k)
        checks.require("topk_ids", topk_ids, checks.INDICES, routes, device)
        checks.require("topk_weights", topk_weights, checks.FLOATS, routes, device)
        if expert_map is not None:
            checks.require("expert_map", expert_map, checks.INDICES, (None,), device)
        if workspace.device != device:
            raise Refusal(
                f"the workspace is on {workspace.device}",
                f"one on {device}, with the weights",
                "make a Workspace for each device",
            )
        if out is not None:
            checks.require("out", out, (torch.bfloat16,), x.shape, device)
        start, size = workspace.scratch.data_ptr(), workspace.scratch.numel()
        for name, tensor in (("x", x), ("out", out)):
            if tensor is not None and 0 <= tensor.data_ptr() - start < size:
                raise Refusal(
                    f"{name} lies in the workspace's scratch",
                    "memory that the call does not overwrite on its way",
                    f"allocate {name} apart",
                )
