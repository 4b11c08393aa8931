"""A worker extension that seeds a server's dummy experts, and records what they compute.

The record is made on the device, so a CUDA graph's replays write it too.
"""

import torch
import triton
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from dsv41_moe.adapter.engine import LayerShape, Weights
from dsv41_moe.adapter.vllm import audit, loaders, method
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
            "input_rms": float(call[0].float().square().mean().sqrt()),
            "routes": int((call[1] >= 0).sum()),
            "fault": int(workspace.fault),
            "scratch": workspace.scratch.data_ptr(),
            "from_float64": oracle.error(
                output, oracle.layer(self.checkpoint(), activation, *call)
            ),
            "from_reference": oracle.error(output, Experts(experts.layer, "reference")(*call)),
        }


def _load_seeded(loader, model, config, stock=DummyModelLoader.load_weights):
    stock(loader, model, config)
    for name, module in model.named_modules():
        if name.endswith(("ffn_norm", "post_attention_layernorm")):
            module.weight.data.fill_(1)  # or the experts' inputs would be near zero
        if isinstance(module, MoERunner):
            layer = module.routed_experts.quant_method.claimed
            tape = TAPES[layer] = Tape(layer, seed=len(TAPES))
            spec, family = layer.spec, "gpt-oss" if layer.spec.interleaved else "deepseek"
            shape = LayerShape(family, spec.experts, spec.hidden, spec.intermediate, spec.top_k)
            loaders.load(module, shape, Weights(**tape.checkpoint()))


def _apply_recorded(self, stock=method.Dsv41Experts.apply, **call):
    stock(self, **call)
    names = "hidden_states", "topk_ids", "topk_weights", "output"
    TAPES[self._layer].record(*(call[name] for name in names))


def _note_compile(*, src, **_):
    if src.fn.module.startswith("dsv41_moe."):
        COMPILED.append(src.name)


def _report_and_listen(model, stock=audit.report):
    COMPILED.clear()  # a draft warms up after its target's audit
    triton.knobs.compilation.listener = _note_compile
    return stock(model)


audit.report = _report_and_listen
DummyModelLoader.load_weights = _load_seeded
method.Dsv41Experts.apply = _apply_recorded


class Probe:
    def clear_tapes(self):
        for tape in TAPES.values():
            tape.eager_calls = 0
            for tensor in (tape.calls, *tape.parts):
                tensor.zero_()
            tape.parts[1].fill_(-1)

    def late_work(self):
        scratch = {layer.converted().workspace.scratch.data_ptr() for layer in TAPES}
        return {"compiled": COMPILED, "scratch": list(scratch)}

    def read_tapes(self):
        return [tape.read() for tape in TAPES.values()]
