"""What counters and the fault check add to a decode step: python -m tests.benchmarks.overhead.

The step is V4.1's 40 expert layers on one of four ranks and nothing else, so a real one is longer.
"""

import logging
import timeit
from dataclasses import replace
from statistics import median

import torch

from dsv41_moe.adapter.layer import Layer, Runtime
from dsv41_moe.adapter.planning import Limits
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.status import Board
from dsv41_moe.adapter.status.ledger import Ledger
from dsv41_moe.adapter.workload import SHAPES, make_calls, make_weights
from tests.adapter.layer.test_life import SPEC
from tests.adapter.status.reports import report

LAYERS, RANKS, CHECKS_IN_A_STEP, ROUNDS = 40, 8, 3, 101
ROWS = (1, 6, 24, 96)


def host_microseconds():
    board, logger = Board([report(n, Ledger.create()) for n in range(RANKS)]), logging.getLogger()
    return CHECKS_IN_A_STEP * min(timeit.repeat(lambda: board.hold(logger), number=1000)) * 1000


def captured(layer, calls):
    """An operator follows each layer, as in a model, and waits for all that the layer does."""
    graph = torch.cuda.CUDAGraph()
    layer.run(*calls[0][:3])
    with torch.cuda.graph(graph):
        for index in range(LAYERS):
            layer.run(*calls[index % len(calls)][:3]).add_(1)
    return graph


def microseconds(graph):
    began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()
    began.record()
    graph.replay()
    ended.record()
    ended.synchronize()
    return 1000 * began.elapsed_time(ended)


def main():
    shape, host = SHAPES["v41-tp4"], host_microseconds()
    sizes = {name: getattr(shape, name) for name in ("experts", "hidden", "intermediate", "top_k")}
    spec = replace(SPEC, **sizes, routed_experts=shape.experts, device=torch.device("cuda"))
    layer = Layer(replace(spec, limits=Limits(max(ROWS))), Runtime(Settings(ladder=ROWS)))
    layer.convert(make_weights(shape, "cuda")[:4], (None, None), None, bool)
    experts = layer.converted().experts
    ledger = experts.counters
    print(f"{torch.cuda.get_device_name()}; the host's checks of {RANKS} ranks take {host:.1f} us")
    for rows in ROWS:
        calls, graphs = make_calls(shape, rows, "cuda"), []
        for experts.counters in (None, ledger, None):
            graphs.append(captured(layer, calls))
        rounds = [list(map(microseconds, graphs)) for _ in range(ROUNDS)]
        bare, counted, control = map(median, zip(*rounds, strict=True))
        print(
            f"{rows} rows: {bare:.1f} us uncounted, {counted - bare:+.1f} counted, "
            f"{control - bare:+.1f} uncounted again; in all {(counted + host) / bare - 1:+.2%}"
        )


if __name__ == "__main__":
    main()
