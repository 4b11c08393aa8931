"""The benchmark's processes and the real vLLM, with stand-ins for what only a GPU has.

Times are made up. vLLM has no MXFP4 kernels here, so stock is ours in bf16.
"""

import time
from contextlib import contextmanager
from functools import partial
from unittest import mock

from msgspec.structs import replace

from dsv41_moe.adapter.bench import floor, gpu
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.tuning import timing
from dsv41_moe.adapter.vllm.driver import Vllm

FAULTY_ROWS = 5
"""Our arm raises when it is timed at this many."""


@contextmanager
def as_if_on_a_gpu(gib=80):
    with (
        mock.patch.object(gpu, "has_kernels", return_value=True),
        mock.patch.object(gpu, "gpu_bytes", return_value=gib << 30),
        mock.patch("torch.cuda.get_device_name", return_value="no GPU"),
    ):
        yield


def _our_replayer(calls):
    if len(calls[0].args[0]) == FAULTY_ROWS:
        raise RuntimeError("a planted fault")
    return lambda: 10.0


def _one_span(work):
    began = time.perf_counter_ns()
    work()
    return [timing.Span(began, time.perf_counter_ns(), "the CPU's")]


def _start_model(start, batching):
    timing.device_spans = _one_span
    return start(batching)


class VllmOnACpu(Vllm):
    def model_runner(self):
        return partial(_start_model, super().model_runner())

    def environment(self, *, gpu):
        return super().environment(gpu=False)

    def load_layer(self, shape, weights, settings, backend="auto"):
        if backend != "auto":
            return super().load_layer(shape, weights, settings, backend)
        timing.replayer = _our_replayer if settings else lambda _: lambda: 30.0
        timing.torch.cuda.synchronize = lambda: None
        floor.measure_ceilings = lambda: floor.Ceilings(1, 1, 1)
        settings = replace(settings or Settings(precision="bf16"), backend="reference")
        return super().load_layer(shape, weights, settings)
