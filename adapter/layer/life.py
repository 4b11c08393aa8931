"""A claimed layer, from the engine's loader to its calls."""

import time
from collections.abc import Callable, Sequence
from copy import copy
from importlib.metadata import version
from typing import Literal

import torch

from dsv41_moe.adapter.drift.build import kernels_fingerprint
from dsv41_moe.adapter.drift.inspection import triton_version
from dsv41_moe.adapter.layer import marks
from dsv41_moe.adapter.layer.claim import LayerSpec, claim, naming, refusal
from dsv41_moe.adapter.layer.marks import Parts
from dsv41_moe.adapter.layer.obstacles import (
    HALF_LOADED,
    RELOADING,
    TOO_WIDE_NOW,
    UNCONVERTED,
    Obstacle,
    uncovered,
)
from dsv41_moe.adapter.layer.room import Room
from dsv41_moe.adapter.layer.runtime import Prepared, Runtime, synchronize
from dsv41_moe.adapter.notation import format_sizes
from dsv41_moe.adapter.planning.graphs import cover
from dsv41_moe.adapter.settings import SWITCH
from dsv41_moe.adapter.status import LayerReport
from dsv41_moe.kernels.moe import Checkpoint, Experts
from dsv41_moe.kernels.plans import Precision
from dsv41_moe.kernels.refusal import Refusal

_KEYS = ("w13_codes", "w13_residuals", "w2_codes", "w2_residuals", "w13_bias", "w2_bias")


def _clock(device: torch.device) -> float:
    synchronize(device)
    return time.perf_counter()


class Layer:
    """Building one claims the layer, or refuses it."""

    def __init__(self, spec: LayerSpec, runtime: Runtime) -> None:
        claim(spec, runtime.settings)
        with naming(spec.name):  # what cannot be planned is refused before the weights load
            plan = runtime.plan(spec, spec.first_precision(runtime.settings))
        if runtime.settings.strict == 2:
            graphs = cover(spec.limits, runtime.settings.graph_bs).rows
            if rows := sorted(graphs.intersection(plan.dropped).union(plan.uncovered_rows)):
                raise refusal(spec.name, uncovered(format_sizes(rows)))
        self.spec = spec
        self._runtime = runtime
        self._prepared: Prepared | None = None
        self._stop: Refusal | None = refusal(spec.name, UNCONVERTED)
        self._unbiased: set[str] = set()
        self._room = Room({})
        self._way_back: Literal["convert", "resume"] | None = None
        self._addresses: tuple[int, int] | None = None
        self._seconds = (0.0, 0.0)

    def mark_unloaded(self, w13_scale: torch.Tensor, w2_scale: torch.Tensor) -> None:
        """Before the first load. Only scales are marked, since dummy loading leaves the codes."""
        marks.plant(self.spec, {"w13_residuals": w13_scale, "w2_residuals": w2_scale})

    def convert(
        self,
        weights: Sequence[torch.Tensor],
        biases: Sequence[torch.Tensor | None],
        expert_map: torch.Tensor | None,
        on_every_rank: Callable[[bool], bool],
    ) -> dict[str, torch.Tensor]:
        """Convert w13, its scales, w2 and its scales in place, and plan and warm the kernels.

        Returns the packed tensors, for the engine to own. `on_every_rank` tells whether a
        condition holds on all the ranks that share this layer.

        After `reopen`, it fills the packed tensors of the first time, and needs no other rank. If
        it then refuses, the layer stays closed.
        """
        given = zip(_KEYS, (*weights, *biases), strict=True)
        parts = {key: tensor for key, tensor in given if tensor is not None}
        if self._prepared is not None:
            return self._refill(parts)
        spec, settings = self.spec, self._runtime.settings
        began = _clock(weights[0].device)
        checkpoint = self._checkpoint(parts)
        precision = self._precision(checkpoint, on_every_rank)
        with naming(spec.name):
            experts = Experts.from_checkpoint(
                checkpoint, spec.activation, precision, settings.backend
            )
            packed = _clock(experts.device)
            self._prepared = self._runtime.prepare(spec, experts, expert_map)
        self._seconds = packed - began, _clock(experts.device) - packed
        tensors = experts.tensors()
        self._addresses = tensors["w13_codes"].data_ptr(), tensors["w2_codes"].data_ptr()
        # A checkpoint may lack the biases that its model has, and so may those that follow it.
        self._unbiased = {key for key in _KEYS[4:] if key in tensors and not tensors[key].any()}
        self._room, self._stop = Room(parts), None
        return tensors

    def _checkpoint(self, parts: Parts) -> Checkpoint:
        spec = self.spec
        for obstacle in marks.survivors(spec, parts):
            raise refusal(spec.name, obstacle)
        w13, w13_scale, w2, w2_scale = (parts[key] for key in _KEYS[:4])
        biases = parts.get("w13_bias"), parts.get("w2_bias")
        with naming(spec.name):
            return Checkpoint(
                w13,
                w13_scale,
                w2,
                w2_scale,
                *biases,
                top_k=spec.top_k,
                interleaved=spec.interleaved,
            )

    def _precision(
        self, checkpoint: Checkpoint, on_every_rank: Callable[[bool], bool]
    ) -> Precision:
        settings = self._runtime.settings
        if self.spec.first_precision(settings) == "bf16":
            return "bf16"
        if settings.precision == "auto":
            return "fp8" if on_every_rank(checkpoint.fits("fp8")) else "bf16"
        if not checkpoint.fits("fp8"):
            obstacle = Obstacle(
                f"{SWITCH}_PRECISION is fp8, and a row's scales are too far apart for it",
                "a precision that keeps every weight exact",
                f"unset {SWITCH}_PRECISION",
            )
            raise refusal(self.spec.name, obstacle)
        return "fp8"

    @property
    def was_converted(self) -> bool:
        return self._prepared is not None

    @property
    def is_ready(self) -> bool:
        return self._stop is None

    def _kept(self) -> Prepared:
        """What outlasts a reload, ready or not."""
        if self._prepared is None:
            raise refusal(self.spec.name, UNCONVERTED)
        return self._prepared

    def converted(self) -> Prepared:
        """A refusal unless the layer is ready to run."""
        if not self.is_ready:
            raise self._refusal()
        return self._kept()

    def _refusal(self) -> Refusal:
        """Why it is closed. An open layer turns down only a second conversion."""
        return copy(self._stop) or refusal(self.spec.name, RELOADING)

    def packed(self) -> dict[str, torch.Tensor]:
        """The tensors that the kernels read. They never move."""
        return self._kept().experts.tensors()

    def close(self, obstacle: Obstacle) -> None:
        """Until it is converted again, a call is a fault, even in a graph's replay."""
        if self.is_ready:
            self._runtime.close(self._kept().experts)
        self._stop, self._way_back = refusal(self.spec.name, obstacle), None

    def suspend(self) -> None:
        """Close it for an update of its model, which may leave this layer's weights alone."""
        if self.is_ready:
            self.close(HALF_LOADED)
            self._way_back = "resume"

    def resume(self) -> None:
        """Open a suspended layer that has not been touched since."""
        if self._way_back == "resume":
            self._open()

    def _open(self) -> None:
        self._runtime.open_again(self._kept().experts)
        self._stop = self._way_back = None

    def room(self) -> dict[str, torch.Tensor]:
        """Where to load new weights in place. Asking changes nothing."""
        return self._room.around(self.packed())

    @torch.inference_mode()
    def reopen(self, parts: Parts) -> None:
        """Close the layer, and clear and mark `parts` for a loader: its `room()`, or any others."""
        self.close(HALF_LOADED)
        for tensor in parts.values():
            tensor.data.zero_()
        marks.plant(self.spec, {key: parts[key] for key in parts.keys() - self._unbiased})
        self._way_back = "convert"

    @torch.inference_mode()
    def _refill(self, parts: Parts) -> dict[str, torch.Tensor]:
        if self._way_back != "convert":
            raise self._refusal()
        self._way_back = None
        experts = self._kept().experts
        try:
            checkpoint = self._checkpoint(parts)
            if experts.precision == "fp8" and not checkpoint.fits("fp8"):
                raise refusal(self.spec.name, TOO_WIDE_NOW)
            with naming(self.spec.name):
                fresh = Experts.from_checkpoint(
                    checkpoint, self.spec.activation, experts.precision, experts.backend
                ).tensors()
        except Refusal as error:
            self._stop = copy(error)  # less its frames
            raise
        packed = experts.tensors()
        for key, tensor in packed.items():
            tensor.copy_(fresh[key])
        self._open()
        return packed

    def run(
        self,
        tokens: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        out: torch.Tensor | None = None,
        held: tuple[torch.Tensor, torch.Tensor] | None = None,
        lane: int = 0,
    ) -> torch.Tensor:
        """Ids count the experts of all ranks. `held` is what the engine now has as w13 and w2.

        Calls that may overlap in time must be in different lanes, of which the limits say how many.
        """
        if (prepared := self._prepared) is None or self._stop is not None:
            # An engine may only log one rank's error, and leave the others waiting for it.
            self._runtime.report_call(self._kept().experts)
            raise self._refusal()
        experts, _, schedule, expert_map, _, _, lanes = prepared
        if held is not None and (held[0].data_ptr(), held[1].data_ptr()) != self._addresses:
            raise refusal(self.spec.name, UNCONVERTED)
        return experts(tokens, topk_ids, topk_weights, expert_map, out, lanes[lane], plan=schedule)

    def report(self) -> LayerReport:
        experts = self.converted().experts
        size = sum(tensor.nbytes for tensor in experts.tensors().values())
        precision, backend = experts.precision, experts.backend
        compiler = f"Triton {triton_version()}"
        if backend == "reference":
            compiler = f"torch {torch.__version__}"
        numeric_class = f"{precision}, {backend}, kernels {kernels_fingerprint()}, {compiler}"
        return LayerReport(
            self.spec.name, experts.tag, precision, backend, numeric_class, size, *self._seconds
        )

    def constants(self) -> str:
        """All that makes this layer's code differ from another's, as far as it is known yet."""
        spec, settings = self.spec, self._runtime.settings
        if self._prepared is None:
            return repr((spec.geometry("bf16"), spec.activation, settings.precision))
        experts = self._prepared.experts
        return repr((self._prepared.key, spec.activation, experts.backend))


def cache_key(layers: Sequence[Layer]) -> dict[str, object]:
    """What an engine must add to the key of anything that it compiles around these layers."""
    return {
        "version": version("dsv41-moe"),
        "kernels": kernels_fingerprint(),
        "layers": [layer.constants() for layer in layers],
    }
