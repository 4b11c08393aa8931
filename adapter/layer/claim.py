"""Whether we can take a layer, decided before its weights are loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from dsv41_moe.adapter.layer.obstacles import Obstacle
from dsv41_moe.adapter.planning import Limits
from dsv41_moe.adapter.settings import SWITCH, WAY_BACK, Settings
from dsv41_moe.adapter.tuning.admission import is_admitted
from dsv41_moe.adapter.tuning.tables import table_folder
from dsv41_moe.kernels.moe import Activation, Refusal, devices
from dsv41_moe.kernels.plans import Geometry, Precision
from dsv41_moe.kernels.plans.gpus import SUPPORTED


@dataclass(frozen=True)
class LayerSpec:
    """What an engine says of an MXFP4 expert layer, with sizes as they are on this rank."""

    name: str
    experts: int
    routed_experts: int
    """Of all ranks."""
    hidden: int
    intermediate: int
    top_k: int
    activation: Activation
    interleaved: bool
    """Gate and up rows take turns."""
    trained_with_fp8: bool
    dtype: torch.dtype
    device: torch.device
    limits: Limits
    eager_flags: str
    """The engine's flags that turn its CUDA graphs off, or nothing if it captures none."""
    from_checkpoint: bool = True
    """False if a loader will leave this shard's scales as they are."""

    def geometry(self, precision: Precision) -> Geometry:
        return Geometry(self.experts, self.hidden, self.intermediate, self.top_k, precision)

    def first_precision(self, settings: Settings) -> Precision:
        left = devices.narrow_precision(settings.precision, settings.backend, self.device)
        return settings.first_precision(self.trained_with_fp8) if left == "auto" else left


def refusal(name: str, obstacle: Obstacle) -> Refusal:
    """A refusal of the named layer, whose remedy includes the way back to stock kernels."""
    remedy = f"{obstacle.remedy}, or {WAY_BACK}" if obstacle.remedy else WAY_BACK
    return Refusal(f"layer {name}: {obstacle.found}", obstacle.required, remedy)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Turn a refusal by the kernels, which know no names, into one of this layer."""
    try:
        yield
    except Refusal as error:
        raise refusal(name, Obstacle(error.found, error.required, error.remedy)) from None


def device_obstacle(device: torch.device, settings: Settings) -> Obstacle | None:
    gpu, name = devices.gpu_of(device), devices.name_of(device)
    if not gpu.families:
        return Obstacle(f"the device is {name}", SUPPORTED, "serve on an H100 or H200")
    if settings.precision == "fp8" and devices.lacks_fp8(device):
        found = f"{SWITCH}_PRECISION is fp8, and {name} has no FP8 tensor cores"
        return Obstacle(found, "bf16 on this GPU", f"unset {SWITCH}_PRECISION")
    if not is_admitted(gpu):
        return Obstacle(
            f"these kernels have not been tested on {name}",
            f"a table in {table_folder()} that admits this GPU",
            "run `dsv41-moe tune MODEL` on it",
        )
    return None


def _obstacles(spec: LayerSpec, settings: Settings) -> Iterator[Obstacle]:
    on_gpu = spec.device.type == "cuda"
    if spec.dtype != torch.bfloat16:
        yield Obstacle(f"activations are {spec.dtype}", "bfloat16", "pass --dtype bfloat16")
    if settings.backend != "reference" and (obstacle := device_obstacle(spec.device, settings)):
        yield obstacle
    if settings.backend == "reference" and on_gpu and spec.eager_flags:
        yield Obstacle(
            f"{SWITCH}_BACKEND=reference waits for the device, and CUDA graphs are on",
            "eager execution for the reference backend",
            f"pass {spec.eager_flags}, unset {SWITCH}_BACKEND",
        )


def claim(spec: LayerSpec, settings: Settings) -> None:
    """Refuse a layer that our kernels cannot serve."""
    for obstacle in _obstacles(spec, settings):
        raise refusal(spec.name, obstacle)
