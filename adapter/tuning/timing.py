"""Device time of calls, replayed from CUDA graphs."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median

import torch

_WARM_ROUNDS, _ROUNDS = 3, 15


def microseconds(arms: Mapping[str, Sequence[Callable[[], object]]]) -> dict[str, float]:
    """Each arm's median time for a call. The arms take turns, so they meet the same clocks."""
    graphs = {name: torch.cuda.CUDAGraph() for name in arms}
    for name, calls in arms.items():
        calls[0]()
        with torch.cuda.graph(graphs[name]):
            for call in calls:
                call()
    samples: dict[str, list[float]] = {name: [] for name in arms}
    for _ in range(_WARM_ROUNDS + _ROUNDS):
        for name, graph in graphs.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graph.replay()  # keeps the GPU busy while the host queues the timed replay
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples[name].append(1e3 * start.elapsed_time(end) / len(arms[name]))
    return {name: median(times[_WARM_ROUNDS:]) for name, times in samples.items()}
