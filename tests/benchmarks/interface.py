"""The Python interface, on layers that nothing was tuned to: python -m tests.benchmarks.interface.

Name some of `LAYERS` to time only those. Warm-up compiles whatever Triton's cache lacks.
"""

import sys
import time
from functools import partial

import torch

from dsv41_moe.adapter import workload
from dsv41_moe.adapter.bench import floor
from dsv41_moe.adapter.bench.shapes import parse_shape
from dsv41_moe.adapter.tuning import timing
from dsv41_moe.kernels.moe import Activation, Experts
from tests.benchmarks.report import table

LAYERS = {
    "granite": ("plain:32x1024x512@k8", Activation()),
    "kimi-k3-tp8": ("plain:896x3584x384@k16", Activation.situ(4.0, 25.0)),
    "v4-pro": ("384x7168x3072@k6", Activation(10.0)),
}
ROWS = 3, 200, 5000, 60000


def timed(work):
    torch.cuda.synchronize()
    began, result = time.perf_counter(), work()
    torch.cuda.synchronize()
    return result, time.perf_counter() - began


def start_up(shape, activation):
    """The layer, and what it cost to get ready."""
    weights = workload.make_weights(shape, "cuda")
    stored = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    precision = "fp8" if shape.trained_with_fp8 else "bf16"
    options = {"top_k": shape.top_k, "activation": activation, "precision": precision}
    experts, converting = timed(partial(Experts.from_mxfp4, *weights[:4], **options))
    spare = torch.cuda.max_memory_allocated() - stored
    _, warming = timed(partial(experts.warm, ROWS[-1], experts.workspace))
    return experts, {
        "Weights, MiB": sum(tensor.nbytes for tensor in weights[:4]) >> 20,
        "Conversion, s": f"{converting:.2f}",
        "Its peak above them, MiB": spare >> 20,
        "Warm-up of every plan, s": f"{warming:.1f}",
    }


def call_cell(experts, shape, rows, ceilings):
    routed = workload.make_calls(shape, rows, "cuda")
    calls = [partial(experts, *call[:3]) for call in routed]
    device = timing.microseconds({"ours": calls})["ours"]
    share = floor.floor_us(shape, routed, ceilings, experts.precision) / device
    return f"{device:.1f}, {share:.0%}, {timing.host_microseconds(calls):.0f}"


def main(*names):
    ceilings, starts, calls = floor.measure_ceilings(), [], []
    for name in names or LAYERS:
        text, activation = LAYERS[name]
        shape = parse_shape(text)
        experts, costs = start_up(shape, activation)
        starts.append({"Layer": name, "Shape": f"`{text}`"} | costs)
        cells = {f"{rows} rows": call_cell(experts, shape, rows, ceilings) for rows in ROWS}
        calls.append({"Layer": name} | cells)
    legend = "A cell has the device's µs, the share of the floor, and the host's µs."
    print(torch.cuda.get_device_name(), table(starts, 2), legend, table(calls, 1), sep="\n\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
