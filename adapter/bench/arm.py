"""One set of kernels in the engine's layer. Each has a process, which loads and times it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from dsv41_moe.adapter import workload
from dsv41_moe.adapter.bench import floor
from dsv41_moe.adapter.engine import Engine, LayerShape, Rank, Routed, Weights, where_it_runs
from dsv41_moe.adapter.layer import Layer
from dsv41_moe.adapter.layer.runtime import Prepared
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.tuning import race, timing

_CHECKED_ROWS = 256
"""Of each call."""


class Case(NamedTuple):
    routing: workload.Routing
    rows: int


class Order(NamedTuple):
    """Our kernels under `settings`, or if that is None the engine's `backend`."""

    engine: Engine
    shape: LayerShape
    cases: Sequence[Case]
    settings: Settings | None
    backend: str = "auto"
    every_plan: bool = False


class Loaded(NamedTuple):
    kernels: str
    precision: str
    weight_ratio: float
    errors: dict[Case, float]


class LayerArm:
    """Building one compiles all that its cases need. The other methods need the GPU alone."""

    def __init__(self, order: Order) -> None:
        self._shape, self._device = order.shape, "cuda" if where_it_runs()["gpu"] else "cpu"
        weights = workload.make_weights(order.shape, self._device)
        self._layer = layer = order.engine.load_layer(
            order.shape, weights, order.settings, order.backend
        )
        torch.cuda.empty_cache()  # other arms are loading too
        if order.every_plan:
            ours = self._ours()
            ours.experts.warm(ours.schedule.chunk, ours.workspace, ours.expert_map)
        stored = sum(tensor.nbytes for tensor in weights if tensor is not None)
        errors = self._errors(weights, order.cases)
        self._loaded = Loaded(layer.kernels, layer.precision, layer.weight_bytes / stored, errors)

    def _ours(self) -> Prepared:
        assert isinstance(self._layer.ours, Layer)
        return self._layer.ours.converted()

    def _make_calls(self, case: Case) -> list[Routed]:
        return workload.make_calls(self._shape, case.rows, self._device, case.routing)

    def _errors(self, weights: Weights, cases: Sequence[Case]) -> dict[Case, float]:
        """The largest case is first, so that the engine's workspace grows once."""
        checked, outputs = [], {}
        for case in sorted(cases, key=lambda case: -case.rows):
            rows = []
            for call in self._make_calls(case):
                checked.append([part[:_CHECKED_ROWS].clone() for part in call])
                rows.append(self._layer.bind(call)()[:_CHECKED_ROWS, : self._shape.hidden].clone())
            outputs[case] = torch.cat(rows)
        together = Routed(*map(torch.cat, zip(*checked, strict=True)))
        wanted = workload.expected(self._shape, weights, together)
        parts = wanted.split([len(output) for output in outputs.values()])
        return dict(zip(outputs, map(workload.error, outputs.values(), parts), strict=True))

    def loaded(self) -> Loaded:
        return self._loaded

    def begin(self, case: Case) -> float:
        """Make this the case that the methods below time. Returns an eager call's host time."""
        self._calls = self._make_calls(case)
        self._bound = list(map(self._layer.bind, self._calls))
        with self._layer.tuning():
            self._bound[0]()
        self._sample = timing.replayer(self._bound)
        return timing.host_microseconds(self._bound)

    def sample(self) -> float:
        return self._sample()

    def ceilings(self) -> floor.Ceilings:
        ceilings = floor.measure_ceilings()
        torch.cuda.empty_cache()
        return ceilings

    def floor_us(self, ceilings: floor.Ceilings) -> float:
        return floor.floor_us(self._shape, self._calls, ceilings, self._loaded.precision)

    def adapter_us(self) -> float:
        """A pair of its own: at its power limit a card is slower after our kernels than stock."""
        assert self._layer.ours is not None
        bare = [partial(self._layer.ours.run, *call[:3]) for call in self._calls]
        times = timing.in_turns({"layer": self._sample, "bare": timing.replayer(bare)})
        return times["layer"] - times["bare"]

    def plan(self) -> str:
        schedule = self._ours().schedule
        return schedule.plan_for(min(len(self._calls[0].tokens), schedule.chunk)).name

    def heat(self) -> race.Heat:
        ours = self._ours()
        return race.heat(ours.experts, ours.workspace, ours.expert_map, self._calls)


@contextmanager
def open_arm(order: Order, folder: Path) -> Iterator[LayerArm]:
    with order.engine.single_layers(max(case.rows for case in order.cases), Rank(folder)):
        arm = LayerArm(order)
        torch.cuda.empty_cache()  # the checkpoint has gone
        yield arm
