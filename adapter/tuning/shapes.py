"""The layers that `bench` and `tune` are given by name or in a short notation, and their GPU."""

import re
from typing import cast, get_args

import msgspec
import torch

from dsv41_moe.adapter.engine import Family, LayerShape
from dsv41_moe.adapter.settings import SWITCH, Settings
from dsv41_moe.adapter.workload import SHAPES
from dsv41_moe.kernels.moe import Refusal, has_kernels
from dsv41_moe.kernels.moe.devices import narrow_precision
from dsv41_moe.kernels.plans import GROUP, Geometry
from dsv41_moe.kernels.plans.gpus import SUPPORTED

_FAMILIES = get_args(Family)
_SIZE = "([1-9][0-9]{0,8})"
_NOTATION = re.compile(
    rf"(?:({'|'.join(_FAMILIES)}):)?{_SIZE}x{_SIZE}x{_SIZE}@k{_SIZE}(?:/ep{_SIZE})?"
)


def geometry_of(shape: LayerShape, settings: Settings) -> Geometry:
    """As a rank has it; a refusal if the kernels take no such layer."""
    sizes = shape.own().experts, shape.hidden, shape.intermediate, shape.top_k
    return Geometry(*sizes, settings.first_precision(shape.trained_with_fp8))


def parse_shape(text: str) -> LayerShape:
    if text in SHAPES:
        return SHAPES[text]
    if not (match := _NOTATION.fullmatch(text.lower())):
        raise Refusal(
            f"there is no shape {text!r:.80}",
            f"one of {', '.join(SHAPES)}, or [FAMILY:]EXPERTSxHIDDENxINTERMEDIATE@kTOP[/epRANKS] "
            f"with a family among {', '.join(_FAMILIES)}",
            "write it as in 128x5120x576@k3 or gpt-oss:128x2880x2880@k4/ep2",
        )
    experts, hidden, intermediate, top_k, shares = (int(size) for size in match.groups("1")[1:])
    for name, count in (("a top-k", top_k), ("a count of ranks", shares)):
        if count > experts:
            found = f"the shape {text} has {name} of {count}"
            raise Refusal(found, f"at most its {experts} experts", "correct it")
    family = cast(Family, match[1] or "deepseek")
    shape = LayerShape(family, experts, hidden, intermediate, top_k, shares=shares)
    geometry_of(shape, Settings())
    return shape


def format_shape(shape: LayerShape) -> str:
    sizes = f"{shape.experts}x{shape.hidden}x{shape.intermediate}@k{shape.top_k}"
    return f"{shape.family}:{sizes}" + (f"/ep{shape.shares}" if shape.shares > 1 else "")


def checkpoint_bytes(geometry: Geometry) -> int:
    weights = 3 * geometry.experts * geometry.hidden * geometry.intermediate
    return weights // 2 + weights // GROUP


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
