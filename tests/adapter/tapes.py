"""Seeds for a server's dummy experts, and a record of what they compute.

The record is made on the device, so a CUDA graph's replays write it too.
"""

import msgspec
import torch
import triton

from dsv41_moe.adapter.engine import LayerShape, Weights
from dsv41_moe.kernels.moe import Experts
from tests import oracle

ROWS = 16
TAPES = {}
COMPILED = []
"""Our kernels that Triton compiled, or read from its cache, after a model's audit."""


class Tape:
    """The first rows of a layer's latest call."""

    def __init__(self, layer, seed):
        self.layer, self.seed, self.spec = layer, seed, layer.spec
        widths = self.spec.hidden, self.spec.top_k, self.spec.top_k, self.spec.hidden
        dtypes = torch.bfloat16, torch.int32, torch.float32, torch.bfloat16
        self.parts = [
            torch.zeros(ROWS, width, dtype=dtype, device=self.spec.device)
            for width, dtype in zip(widths, dtypes, strict=True)
        ]
        self.calls = torch.zeros((), dtype=torch.int64, device=self.spec.device)
        self.eager_calls = 0

    def checkpoint(self):
        spec = self.spec
        sizes = spec.experts, spec.hidden, spec.intermediate
        return oracle.checkpoint(*sizes, bias=spec.interleaved, seed=self.seed, device=spec.device)

    def record(self, *call):
        for part, tensor in zip(self.parts, call, strict=True):
            part[: len(tensor)] = tensor[:ROWS]
        self.calls += 1
        self.eager_calls += not (self.calls.is_cuda and torch.cuda.is_current_stream_capturing())

    def read(self):
        *call, output = self.parts
        experts, workspace, *_ = self.layer.converted()
        activation = oracle.GPT_OSS if self.spec.interleaved else oracle.DEEPSEEK
        return {
            "name": self.spec.name,
            "experts": self.spec.experts,
            "backend": experts.backend,
            "precision": experts.precision,
            "replays": int(self.calls) - self.eager_calls,
            "calls": int(self.calls),
            "eager_calls": self.eager_calls,
            "input_rms": float(call[0].float().square().mean().sqrt()),
            "routes": int((call[1] >= 0).sum()),
            "fault": int(workspace.fault),
            "scratch": workspace.scratch.data_ptr(),
            "from_float64": oracle.error(
                output, oracle.layer(self.checkpoint(), activation, *call)
            ),
            "from_reference": oracle.error(output, Experts(experts.layer, "reference")(*call)),
        }


def seed(layer, load):
    """Start a layer's tape, and call `load` with the shape and the weights that it expects."""
    tape = TAPES[layer] = Tape(layer, seed=len(TAPES))
    spec, family = layer.spec, "gpt-oss" if layer.spec.interleaved else "deepseek"
    shape = LayerShape(family, spec.experts, spec.hidden, spec.intermediate, spec.top_k)
    load(shape, Weights(**tape.checkpoint()))


def _note_compile(*, src, **_):
    if src.fn.module.startswith("dsv41_moe."):
        COMPILED.append(src.name)


def listen_after(audit):
    """Note what is compiled after the last call of an adapter's audit."""
    stock = audit.report

    def report(*args):
        COMPILED.clear()  # a draft warms up after its target's audit
        triton.knobs.compilation.listener = _note_compile
        return stock(*args)

    audit.report = report


def check(layers, backend, precision):
    """What must hold of the tapes of a server's layers."""
    assert len({layer["scratch"] for layer in layers}) == 1
    for layer in layers:
        assert (layer["backend"], layer["precision"], layer["fault"]) == (backend, precision, 0)
        assert layer["routes"] > 0
        assert (layer["replays"] > 0) == (backend == "hopper")
        assert layer["from_float64"] < oracle.ERROR_BOUND[precision]
        assert layer["from_reference"] < oracle.FROM_REFERENCE[precision]


class Probe:
    def clear_tapes(self):
        for tape in TAPES.values():
            tape.eager_calls = 0
            for tensor in (tape.calls, *tape.parts):
                tensor.zero_()
            tape.parts[1].fill_(-1)

    def late_work(self):
        scratch = {layer.converted().workspace.scratch.data_ptr() for layer in TAPES}
        ledger = msgspec.to_builtins(next(iter(TAPES))._runtime.ledger.address)
        found = {"compiled": COMPILED, "scratch": list(scratch), "ledger": ledger}
        return found | {"reserved": torch.cuda.memory_reserved()}

    def read_tapes(self):
        return [tape.read() for tape in TAPES.values()]


def assert_counted(before, after, layers):
    """What `status` showed around some requests, against those requests' tapes."""
    added = [now["calls"] - then["calls"] for then, now in zip(before, after, strict=True)]
    assert sorted(added) == sorted(layer["calls"] for layer in layers)
    assert all(layer["rows"] > layer["calls"] > 0 == layer["fault"] for layer in after)
