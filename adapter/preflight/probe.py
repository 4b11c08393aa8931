"""One rank's share of the probe: marked weights, through the engine's loader and its own call."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec
import torch

from dsv41_moe.adapter import workload
from dsv41_moe.adapter.engine import Engine, LayerShape, LoadedLayer, Rank, Routed, Weights
from dsv41_moe.adapter.notation import Override
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.kernels.plans import GROUP, PLANS

BOUNDS = {"fp8": 0.08, "bf16": 0.01}
"""Rounding stays under these. A misplaced projection, shard or expert is several times them."""
_ROWS = 300
_PLAN_ROWS = {name: 40 + index for index, name in enumerate(PLANS)}


class Probe(msgspec.Struct, frozen=True):
    family: str
    rank: int
    ranks: int
    expert_parallel: bool
    device: str
    precision: str
    error: float
    """Relative L2, against float32 on the checkpoint's bytes."""
    fault: str
    """Empty if it passed."""

    def __str__(self) -> str:
        split = "expert" if self.expert_parallel else "tensor"
        return f"{self.family}, {split}-parallel rank {self.rank} of {self.ranks}, {self.device}"


def _shapes(ranks: int, device: str) -> Iterator[LayerShape]:
    """A shard is an odd number of groups. On a GPU, sizes are enough for every ring to wrap."""
    hidden, groups = (256, 3 * ranks) if device == "cpu" else (2304, 19)
    plain = LayerShape("plain", 4 * ranks, hidden, GROUP * groups, 3)
    yield plain
    yield replace(plain, family="deepseek", routed_scale=1.5)
    yield replace(plain, family="deepseek-v4", routed_scale=1.5)
    yield replace(plain, family="gpt-oss", intermediate=GROUP * (groups - 1))  # a short last shard


def _marked(shape: LayerShape, device: str) -> Weights:
    """Gates reach past the activation's limit, and ups are a quarter of their size."""
    weights = workload.make_weights(shape, device)
    gates, ups = weights.w13_scale.chunk(2, 1)
    gain = 5 if device == "cpu" else 3
    gates += gain
    ups += gain - 2
    return weights


def _swapped(weights: Weights) -> Weights:
    names = ("w13", "w13_scale", "w13_bias")
    tensors = {name: tensor for name in names if (tensor := getattr(weights, name)) is not None}
    return weights._replace(**{name: t.roll(t.shape[1] // 2, 1) for name, t in tensors.items()})


def _plans_agree(layer: LoadedLayer, call: Routed) -> bool:
    whole = layer.bind(call)().clone()
    return all(
        torch.equal(layer.bind(Routed(*(part[:rows] for part in call)))(), whole[:rows])
        for rows in (1, 16, *_PLAN_ROWS.values())
    )


def _judge(
    engine: Engine, shape: LayerShape, settings: Settings, device: str
) -> tuple[str, float, str]:
    weights = _marked(shape, device)
    call = workload.make_calls(shape, _ROWS, device)[0]
    layer = engine.load_layer(shape, weights, settings)
    got, bound = layer.whole(call), BOUNDS[layer.precision]
    error, fault = workload.error(got, workload.expected(shape, weights, call)), ""
    if not error <= bound:
        fault = f"the output is {error:.0%} from the reference, where {bound:.0%} is allowed"
        if workload.error(got, workload.expected(shape, _swapped(weights), call)) <= bound:
            fault += ": it is what swapping gate and up gives"
    elif not _plans_agree(layer, call):
        fault = "a row's bits change with the plan or the batch"
    return layer.precision, error, fault


def run_probes(engine: Engine, places: Sequence[Rank], pin: str, device: str) -> list[Probe]:
    """Every family of model, in each of the places that this process takes in turn."""
    settings = Settings(
        backend="reference" if device == "cpu" else "auto",
        pin=pin,
        plan_table=tuple(Override(rows, rows, name) for name, rows in _PLAN_ROWS.items()),
    )
    probes = []
    for place in places:
        with engine.single_layers(_ROWS, place):
            for shape in _shapes(place.ranks, device):
                verdict = _judge(engine, shape, settings, device)
                where = place.number, place.ranks, place.expert_parallel, device
                probes.append(Probe(shape.family, *where, *verdict))
    return probes
