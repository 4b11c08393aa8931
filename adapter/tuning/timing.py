"""The time of calls: on the device, replayed from CUDA graphs, and on the host."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

import torch

Calls = Sequence[Callable[[], object]]
Sampler = Callable[[], float]

_WARM_ROUNDS, _ROUNDS, _HOST_ROUNDS = 3, 15, 9


class Span(NamedTuple):
    """A kernel or a copy on the device, in nanoseconds."""

    start: int
    end: int
    name: str


def replayer(calls: Calls) -> Sampler:
    """Capture the calls. Each sample replays them, and gives the microseconds of one."""
    graph = torch.cuda.CUDAGraph()
    calls[0]()
    with torch.cuda.graph(graph):
        for call in calls:
            call()

    def sample() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the GPU busy while the host queues the timed replay
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return 1e3 * float(start.elapsed_time(end)) / len(calls)  # this keeps their inputs alive

    return sample


def in_turns(
    arms: Mapping[str, Sampler],
    rounds: int = _ROUNDS,
    warm_rounds: int = _WARM_ROUNDS,
    give_up: float | None = None,
) -> dict[str, float]:
    """Each arm's median sample. The arms take turns, so they meet the same clocks.

    One that stays `give_up` times as slow as the best while they warm up keeps its least sample.
    """
    warm = [{name: sample() for name, sample in arms.items()} for _ in range(warm_rounds)]
    least = {name: min(times[name] for times in warm) for name in arms}
    close = [name for name in arms if not give_up or least[name] <= give_up * min(least.values())]
    timed = [{name: arms[name]() for name in close} for _ in range(rounds)]
    return least | {name: median(times[name] for times in timed) for name in close}


def microseconds(arms: Mapping[str, Calls], give_up: float | None = None) -> dict[str, float]:
    """Each arm's device time for a call."""
    return in_turns({name: replayer(calls) for name, calls in arms.items()}, give_up=give_up)


def host_microseconds(calls: Calls) -> float:
    """The time to enqueue an eager call. A burst starts on an idle GPU, and fills no queue."""

    def sample() -> float:
        began = time.perf_counter()
        for call in calls:
            call()
        ended = time.perf_counter()
        torch.cuda.synchronize()
        return 1e6 * (ended - began) / len(calls)

    return in_turns({"host": sample}, _HOST_ROUNDS, warm_rounds=1)["host"]


def device_spans(work: Callable[[], object]) -> list[Span]:
    """What this process runs on the device meanwhile. The profiler slows its host for good."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as run:
        work()
    return sorted(
        Span(event.start_ns(), event.end_ns(), event.name())
        for event in run.profiler.kineto_results.events()
        if event.device_type().name == "CUDA"
    )


def busy_milliseconds(spans: Iterable[Span]) -> float:
    """The time that at least one of them covers. They come in the order of their starts."""
    total = reached = 0
    for start, end, _ in spans:
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total / 1e6
