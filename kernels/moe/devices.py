"""Which kernels run on a device."""

from functools import cache
from typing import Literal, get_args

import torch

from dsv41_moe.kernels.plans import Family, Gpu, Precision
from dsv41_moe.kernels.plans.gpus import SUPPORTED
from dsv41_moe.kernels.refusal import Refusal

Backend = Literal[Family, "reference"]

_NO_GPU = Gpu((0, 0), 0)


@cache
def gpu_of(device: torch.device) -> Gpu:
    """No family runs on what it gives for any device but an NVIDIA GPU."""
    if device.type != "cuda" or not torch.cuda.is_available() or torch.version.hip:
        return _NO_GPU
    gpu = torch.cuda.get_device_properties(device)
    return Gpu((gpu.major, gpu.minor), gpu.multi_processor_count)


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def has_kernels(device: torch.device) -> bool:
    """Whether a family of the tuned kernels runs on this device."""
    return bool(gpu_of(device).families)


def lacks_fp8(device: torch.device) -> bool:
    return has_kernels(device) and "fp8" not in gpu_of(device).precisions


def choose_backend(asked: Backend | Literal["auto"], device: torch.device) -> Backend:
    if asked not in (known := ("auto", *get_args(Backend))):
        raise Refusal(f"the backend is {asked!r}", f"one of {', '.join(known)}", "choose one")
    if asked == "reference" or (asked == "auto" and device.type == "cpu"):
        return "reference"
    for family in gpu_of(device).families:
        if asked in ("auto", family):
            return family
    raise Refusal(
        f"the weights are on {name_of(device)}",
        "a GPU of compute capability 9.0" if asked == "hopper" else SUPPORTED,
        "move them to one, or pass backend='reference' for the slow reference backend",
    )


def narrow_precision(
    asked: Precision | Literal["auto"], backend: Backend | Literal["auto"], device: torch.device
) -> Precision | Literal["auto"]:
    """What is left to choose from, once the device has had its say."""
    if backend == "reference" or not lacks_fp8(device):
        return asked
    if asked == "fp8":
        raise Refusal(
            f"the precision is fp8, and {name_of(device)} has no FP8 tensor cores",
            "bf16 on this GPU",
            "choose the precision auto or bf16",
        )
    return "bf16" if asked == "auto" else asked
