"""One shape's share of the benchmark, in a process of its own."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import torch

from dsv41_moe.adapter import workload
from dsv41_moe.adapter.bench import floor
from dsv41_moe.adapter.engine import Engine, LayerShape, LoadedLayer, Rank, Routed, Weights
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.tuning import timing

_CHECKED_ROWS = 256
"""Of each call."""


class Arm(msgspec.Struct, frozen=True):
    us: float
    error: float
    """Relative L2, against float32."""


class Point(msgspec.Struct, frozen=True):
    rows: int
    floor_us: float
    floor_share: float
    ratio: float
    """Stock time over ours."""
    arms: dict[str, Arm]
    adapter_us: float
    """What the engine's layer takes over our kernels alone."""


class ShapeResult(msgspec.Struct, frozen=True):
    shape: str
    precision: str
    stock_kernels: str
    weight_ratio: float
    """Our converted bytes over the checkpoint's."""
    ceilings: floor.Ceilings
    points: list[Point]


def _measure(
    shape: LayerShape, weights: Weights, layers: Mapping[str, LoadedLayer], calls: Sequence[Routed]
) -> dict[str, Arm]:
    checked = Routed(
        *(torch.cat([t[:_CHECKED_ROWS] for t in ts]) for ts in zip(*calls, strict=True))
    )
    wanted = workload.expected(shape, weights, checked)
    bound = {name: [layer.bind(call) for call in calls] for name, layer in layers.items()}
    with layers["stock"].tuning():
        bound["stock"][0]()
    arms = {}
    for name, time in timing.microseconds(bound).items():
        got = torch.cat([call()[:_CHECKED_ROWS, : shape.hidden].float() for call in bound[name]])
        arms[name] = Arm(time, workload.error(got, wanted))
    return arms


def _adapter_us(layer: LoadedLayer, calls: Sequence[Routed]) -> float:
    """A pair of its own: a card at its power limit is slower after our kernels than after stock."""
    assert layer.ours is not None
    bare = [partial(layer.ours.run, *call[:3]) for call in calls]
    times = timing.microseconds({"layer": list(map(layer.bind, calls)), "bare": bare})
    return times["layer"] - times["bare"]


def race(
    engine: Engine,
    name: str,
    row_counts: Sequence[int],
    settings: Settings,
    gpu_alone: AbstractContextManager[object],
) -> ShapeResult:
    """Load and compile both layers, and then time them inside `gpu_alone`."""
    shape = workload.SHAPES[name]
    with TemporaryDirectory() as folder, engine.single_layers(max(row_counts), Rank(Path(folder))):
        weights = workload.make_weights(shape, "cuda")
        layers = {
            "ours": engine.load_layer(shape, weights, settings),
            "stock": engine.load_layer(shape, weights, None),
        }
        for rows in sorted(row_counts, reverse=True):  # stock kernels compile on first use
            layers["stock"].bind(workload.make_calls(shape, rows, "cuda")[0])()
        torch.cuda.synchronize()
        precision = layers["ours"].precision
        points = []
        with gpu_alone:
            ceilings = floor.measure_ceilings()
            for rows in row_counts:
                calls = workload.make_calls(shape, rows, "cuda")
                arms = _measure(shape, weights, layers, calls)
                least, ours = floor.floor_us(shape, calls, ceilings, precision), arms["ours"].us
                speedup, added = arms["stock"].us / ours, _adapter_us(layers["ours"], calls)
                points.append(Point(rows, least, least / ours, speedup, arms, added))
    stored = sum(tensor.nbytes for tensor in weights if tensor is not None)
    ratio = layers["ours"].weight_bytes / stored
    return ShapeResult(name, precision, layers["stock"].kernels, ratio, ceilings, points)
