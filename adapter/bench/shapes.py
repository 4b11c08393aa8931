"""The layers that `bench` and `tune` are given by name or in a short notation."""

import re
from dataclasses import replace
from typing import cast, get_args

from dsv41_moe.adapter.engine import Family, LayerShape
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.workload import SHAPES
from dsv41_moe.kernels.moe import Refusal
from dsv41_moe.kernels.plans import GROUP, Geometry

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
    geometry_of(replace(shape, shares=1), Settings())  # the routes go to all ranks' experts
    return shape


def format_shape(shape: LayerShape) -> str:
    sizes = f"{shape.experts}x{shape.hidden}x{shape.intermediate}@k{shape.top_k}"
    return f"{shape.family}:{sizes}" + (f"/ep{shape.shares}" if shape.shares > 1 else "")


def checkpoint_bytes(geometry: Geometry) -> int:
    weights = 3 * geometry.experts * geometry.hidden * geometry.intermediate
    return weights // 2 + weights // GROUP
