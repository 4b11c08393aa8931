"""A worker extension that tapes the expert layers of a vLLM server."""

from functools import partial

from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from dsv41_moe.adapter.layer import Layer
from dsv41_moe.adapter.vllm import audit, loaders
from tests.adapter import tapes


def _load_seeded(loader, model, config, stock=DummyModelLoader.load_weights):
    stock(loader, model, config)
    for name, module in model.named_modules():
        if name.endswith(("ffn_norm", "post_attention_layernorm")):
            module.weight.data.fill_(1)  # or the experts' inputs would be near zero
        if isinstance(module, MoERunner):
            tapes.seed(module.routed_experts.quant_method.claimed, partial(loaders.load, module))


def _run_recorded(self, tokens, topk_ids, topk_weights, *rest, stock=Layer.run):
    output = stock(self, tokens, topk_ids, topk_weights, *rest)
    tapes.TAPES[self].record(tokens, topk_ids, topk_weights, output)
    return output


tapes.listen_after(audit)
DummyModelLoader.load_weights = _load_seeded
Layer.run = _run_recorded
Probe = tapes.Probe
