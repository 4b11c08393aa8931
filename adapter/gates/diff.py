"""Compute one token in two ways, and find the first stage at which they part."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import msgspec
import torch

from dsv41_moe.adapter.engine import has_gpu
from dsv41_moe.adapter.gates.session import Session, open_session
from dsv41_moe.adapter.gates.setup import STRICT, Subject, prepared
from dsv41_moe.adapter.probe.agent import Probe
from dsv41_moe.adapter.probe.records import Tapped
from dsv41_moe.adapter.settings import SWITCH, Settings
from dsv41_moe.kernels.moe import Refusal, Stages

Against = Literal["batch", "reference", "stock"]
INNER = ("route", "quantise", "first GEMM", "requantise", "second GEMM", "sum")
BOUNDS = {"fp8": 0.1, "bf16": 0.02}
"""How far, in relative L2, other kernels may be from ours on the same inputs."""
Calls = list[dict[str, Tapped]]
"""By rank and layer. The last row is the token's."""
Traces = list[dict[str, Stages]]


class StageDiff(msgspec.Struct, frozen=True):
    layer: str
    stage: str
    values: int
    differing: int
    largest: float
    """Of the differences. Infinite, and null in JSON, where just one side is not finite."""
    error: float
    """Relative L2."""
    ok: bool = True
    """False for a stage of ours that had the same inputs both ways, and is past its bound."""


class DiffResult(msgspec.Struct, frozen=True):
    ok: bool
    against: Against
    backend: str
    position: int
    stages: list[StageDiff]
    first_divergent: StageDiff | None


class Way(NamedTuple):
    calls: Calls
    traces: Traces | None = None
    """Of the first way's inputs, whichever way this is."""


def compare(
    layer: str, stage: str, first: torch.Tensor, second: torch.Tensor, bound: float = torch.inf
) -> StageDiff:
    first, second = first.double(), second.double()
    same = (first == second) | (first.isnan() & second.isnan())
    gaps = (first - second).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)
    size = max(each.nan_to_num(0, 0, 0).norm() for each in (first, second))
    error = 0.0 if same.all() else float(gaps.norm() / size)
    differing = int((~same).sum())
    return StageDiff(
        layer, stage, same.numel(), differing, float(gaps.max()), error, error <= bound
    )


def _router(taps: Tapped, with_choices: bool) -> torch.Tensor:
    """Its logits, and then each slot's expert and weight. Some stock kernels choose unseen."""
    parts = ("logits", "ids", "weights") if with_choices else ("logits",)
    return torch.cat([taps[part][-1].double() for part in parts])


def stage_diffs(first: Way, second: Way, bounds: dict[str, float]) -> Iterator[StageDiff]:
    """Each layer's stages, in the order in which they run."""
    for layer, bound in bounds.items():
        ways = [[rank[layer] for rank in way.calls] for way in (first, second)]
        width = min(taps[0][tap].shape[1] for taps in ways for tap in ("input", "output"))
        choices = all("ids" in taps[0] for taps in ways)
        one, other = (taps[0] for taps in ways)  # every rank has the same
        ahead = [
            compare(layer, "attention", one["input"][-1, :width], other["input"][-1, :width]),
            compare(layer, "router", _router(one, choices), _router(other, choices)),
        ]
        yield from ahead
        if first.traces and second.traces:
            traces = [[rank[layer] for rank in each] for each in (first.traces, second.traces)]
            for index, stage in enumerate(INNER):
                left, right = (torch.cat([rank[index] for rank in each]) for each in traces)
                yield compare(layer, stage, left, right, 0 if stage == "route" else bound)
        # Stock kernels may split a layer between ranks at other columns.
        left, right = (
            torch.stack([rank["output"][-1, :width].double() for rank in taps]).sum(0)
            for taps in ways
        )
        same_inputs = not any(each.differing for each in ahead)
        yield compare(layer, "experts", left, right, bound if same_inputs else torch.inf)


def _walked(session: Session, tokens: list[int]) -> Calls:
    return [walk.steps[-1].layers for walk in session.walk(tokens[:1], [*tokens[1:], 0])]


def _traced(session: Session, calls: Calls, *backend: str) -> Traces:
    return session.ask_each(Probe.trace, [(rank, *backend) for rank in calls])


def batch_and_walk(session: Session, tokens: list[int]) -> tuple[Way, Way]:
    batch = [walk.steps[-1].layers for walk in session.walk(tokens, [0])]
    alone = [
        {layer: {tap: rows[-1:] for tap, rows in taps.items()} for layer, taps in rank.items()}
        for rank in batch
    ]
    return Way(batch, _traced(session, batch)), Way(
        _walked(session, tokens), _traced(session, alone)
    )


def ours_and_reference(session: Session, tokens: list[int]) -> tuple[Way, Way]:
    calls = _walked(session, tokens)
    ours, reference_traces = (
        Way(calls, _traced(session, calls)),
        _traced(session, calls, "reference"),
    )
    session.ask(Probe.use, "reference")
    reference = Way(_walked(session, tokens), reference_traces)
    session.ask(Probe.use, session.board.reports[0].models[0].backend)
    return ours, reference


def conclude(
    session: Session, against: Against, ways: tuple[Way, Way], position: int, tolerance: float
) -> DiffResult:
    target = session.board.reports[0].models[0]
    bounds = {
        layer.name: 0 if against == "batch" else BOUNDS[layer.precision]
        for layer in target.converted
    }
    stages = list(stage_diffs(*ways, bounds))
    divergent = next((stage for stage in stages if stage.error > tolerance), None)
    ok = all(stage.ok for stage in stages)
    return DiffResult(ok, against, target.backend, position, stages, divergent)


def run_diff(
    subject: Subject,
    tokens: list[int],
    against: Against,
    tolerance: float,
    settings: Settings,
    progress: Callable[[str], None],
) -> DiffResult:
    """For the last of the `tokens`."""
    engine = subject.engine
    if against == "stock" and not has_gpu(settings):
        raise Refusal(
            "--against is stock, and this would run on the CPU",
            "a GPU, since the engine has no MXFP4 kernels for a CPU",
            f"run it on one with {SWITCH}_BACKEND unset, or pass --against batch",
        )
    with prepared(subject, settings, progress, tokens=len(tokens) + 1, graphs=False) as serving:
        with open_session(engine, serving, STRICT, progress) as session:
            progress(f"Computing the token at position {len(tokens) - 1}")
            if against == "stock":
                ours = Way(_walked(session, tokens))
            else:
                ways = (batch_and_walk if against == "batch" else ours_and_reference)(
                    session, tokens
                )
        if against == "stock":
            progress("Now on the engine's own kernels")
            with open_session(engine, serving, {SWITCH: "0"}, progress) as stock:
                ways = ours, Way(_walked(stock, tokens))
    return conclude(session, against, ways, len(tokens) - 1, tolerance)
