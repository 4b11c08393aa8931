"""A claimed layer, from the engine's loader to its calls."""

import time
from collections.abc import Callable, Sequence
from importlib.metadata import version

import torch

from dsv41_moe.adapter.drift.build import kernels_fingerprint
from dsv41_moe.adapter.drift.inspection import triton_version
from dsv41_moe.adapter.layer.claim import LayerSpec, claim, naming, refusal
from dsv41_moe.adapter.layer.obstacles import RELOADING, UNCONVERTED, Obstacle, uncovered
from dsv41_moe.adapter.layer.runtime import Prepared, Runtime
from dsv41_moe.adapter.notation import format_sizes
from dsv41_moe.adapter.planning.graphs import cover
from dsv41_moe.adapter.settings import SWITCH
from dsv41_moe.adapter.status import LayerReport
from dsv41_moe.kernels.moe import Checkpoint, Experts
from dsv41_moe.kernels.moe.mxfp4 import NAN_SCALE
from dsv41_moe.kernels.plans import Precision


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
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
        self._converted: Prepared | None = None
        self._addresses: tuple[int, int] | None = None
        self._seconds = (0.0, 0.0)

    def _first_scales(
        self, w13_scale: torch.Tensor, w2_scale: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """Every expert's first scale byte in each projection, which no shard's padding covers."""
        up_row = 1 if self.spec.interleaved else self.spec.intermediate
        return {
            "gate": w13_scale[:, 0, 0],
            "up": w13_scale[:, up_row, 0],
            "down": w2_scale[:, 0, 0],
        }

    def mark_unloaded(self, w13_scale: torch.Tensor, w2_scale: torch.Tensor) -> None:
        """Plant bytes for the loader to overwrite: engines do not notice weights left unfilled."""
        if self.spec.from_checkpoint:
            for marks in self._first_scales(w13_scale, w2_scale).values():
                marks.fill_(NAN_SCALE)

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
        """
        spec, settings = self.spec, self._runtime.settings
        if self._converted is not None:
            raise refusal(spec.name, RELOADING)
        w13, w13_scale, w2, w2_scale = weights
        w13_bias, w2_bias = biases
        began = _clock(w2.device)
        self._require_loaded(w13_scale, w2_scale)
        with naming(spec.name):
            checkpoint = Checkpoint(
                w13,
                w13_scale,
                w2,
                w2_scale,
                w13_bias,
                w2_bias,
                top_k=spec.top_k,
                interleaved=spec.interleaved,
            )
        precision = self._precision(checkpoint, on_every_rank)
        with naming(spec.name):
            experts = Experts.from_checkpoint(
                checkpoint, spec.activation, precision, settings.backend
            )
            packed = _clock(experts.device)
            self._converted = self._runtime.prepare(spec, experts, expert_map)
        self._seconds = packed - began, _clock(experts.device) - packed
        tensors = experts.tensors()
        self._addresses = tensors["w13_codes"].data_ptr(), tensors["w2_codes"].data_ptr()
        return tensors

    def _require_loaded(self, w13_scale: torch.Tensor, w2_scale: torch.Tensor) -> None:
        for projection, marks in self._first_scales(w13_scale, w2_scale).items():
            if missing := (marks == NAN_SCALE).nonzero().flatten().tolist():
                obstacle = Obstacle(
                    f"the {projection} scales of {len(missing)} of its {len(marks)} experts, from "
                    f"expert {missing[0]} on this rank, were never loaded or are NaN",
                    "a checkpoint that has every expert tensor, under the name the model expects",
                    "check the checkpoint's tensor names and that it is complete",
                )
                raise refusal(self.spec.name, obstacle)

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

    def converted(self) -> Prepared:
        if self._converted is None:
            raise refusal(self.spec.name, UNCONVERTED)
        return self._converted

    def run(
        self,
        tokens: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        out: torch.Tensor | None = None,
        held: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """Ids count the experts of all ranks. `held` is what the engine now has as w13 and w2."""
        if held is not None and (held[0].data_ptr(), held[1].data_ptr()) != self._addresses:
            raise refusal(self.spec.name, UNCONVERTED)
        experts, workspace, schedule, expert_map, _, _ = self.converted()
        return experts(tokens, topk_ids, topk_weights, expert_map, out, workspace, plan=schedule)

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
        if self._converted is None:
            return repr((spec.geometry("bf16"), spec.activation, settings.precision))
        experts = self._converted.experts
        return repr((self._converted.key, spec.activation, experts.backend))


def cache_key(layers: Sequence[Layer]) -> dict[str, object]:
    """What an engine must add to the key of anything that it compiles around these layers."""
    return {
        "version": version("dsv41-moe"),
        "kernels": kernels_fingerprint(),
        "layers": [layer.constants() for layer in layers],
    }
