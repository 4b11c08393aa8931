"""What `bench` and `tune` ask of this machine's GPU."""

import msgspec
import torch

from dsv41_moe.adapter.settings import SWITCH, Settings
from dsv41_moe.kernels.moe import Refusal, has_kernels
from dsv41_moe.kernels.moe.devices import narrow_precision
from dsv41_moe.kernels.plans.gpus import SUPPORTED


def on_this_gpu(settings: Settings) -> Settings:
    """With the precision that a server would be left with."""
    precision = narrow_precision(settings.precision, settings.backend, torch.device("cuda"))
    return msgspec.structs.replace(settings, precision=precision)


def require_gpu(settings: Settings) -> None:
    """Only the tuned kernels are worth timing."""
    if settings.backend == "reference":
        raise Refusal(
            f"{SWITCH}_BACKEND is reference", "the tuned kernels, to time them", "unset it"
        )
    if not has_kernels(torch.device("cuda")):
        raise Refusal(
            "this machine has no GPU that the kernels run on",
            SUPPORTED,
            "run this on one; `dsv41-moe demo` and `dsv41-moe plan` work without",
        )


def gpu_bytes() -> int:
    return int(torch.cuda.get_device_properties("cuda").total_memory)


def require_room(name: str, needed: int) -> None:
    if needed > gpu_bytes():
        raise Refusal(
            f"{name} would take about {needed >> 30} GiB",
            f"at most this GPU's {gpu_bytes() >> 30} GiB",
            "choose a smaller share of the layer",
        )
