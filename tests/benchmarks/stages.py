"""Where a call's time goes: python -m tests.benchmarks.stages.

Stages overlap, so each is given the microseconds from the end of the one before it to its own.
"""

from collections import defaultdict
from functools import partial
from itertools import pairwise
from statistics import median

from dsv41_moe.adapter import workload
from dsv41_moe.adapter.tuning import timing
from tests.benchmarks.report import table

SHAPE, ROWS = workload.SHAPES["v41-tp4"], (1, 6, 96, 1024, 8192)
STAGES = {
    3: ("First GEMM", "Second GEMM", "Combine"),
    5: ("Route", "First GEMM", "Quantise", "Second GEMM", "Combine"),
    6: ("Route", "Route", "First GEMM", "Quantise", "Second GEMM", "Combine"),
}
"""By a call's launches."""


def stage_cells(calls):
    """Of a sample's second replay, whose first launch has one before it too."""
    spans = timing.device_spans(timing.replayer(calls))
    spans = [span for span in spans if span.name == "grouped_gemm" or span.name.startswith("_")]
    launches = len(spans) // 2
    names, times = STAGES[launches // len(calls)], defaultdict(list)
    for index, (before, span) in enumerate(pairwise(spans[launches - 1 :])):
        times[index % len(names)].append((span.end - before.end) / 1e3)
    totals = dict.fromkeys(names, 0.0)
    for index, name in enumerate(names):
        totals[name] += median(times[index])
    return {name: f"{totals[name]:.1f}" if name in totals else "" for name in STAGES[5]}


def main():
    experts = workload.convert(SHAPE, workload.make_weights(SHAPE, "cuda"), "fp8", "auto")
    experts.warm(ROWS[-1], experts.workspace)
    lines = []
    for rows in ROWS:
        calls = [partial(experts, *call[:3]) for call in workload.make_calls(SHAPE, rows, "cuda")]
        lines.append({"Rows": rows} | stage_cells(calls))
    print(table(lines))


if __name__ == "__main__":
    main()
