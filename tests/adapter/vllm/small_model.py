"""Expert layers in a model that vLLM can load and reload, and what they should give."""

import os
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Dynamic
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.platforms import current_platform

from dsv41_moe.adapter.checkpoints import by_expert
from dsv41_moe.adapter.engine import LayerShape, Weights
from dsv41_moe.adapter.vllm import loaders, standalone
from dsv41_moe.kernels.refusal import Refusal
from tests import oracle

DEVICE = current_platform.device_type
# Half a panel ends each hidden size. Four ranks get 64, 64, 32 and 0 of gpt-oss's columns.
PLAIN, GPT_OSS = LayerShape("plain", 8, 160, 128, 3), LayerShape("gpt-oss", 8, 96, 160, 3)
LARGE = LayerShape("plain", 8, 4096, 1024, 3)
MODEL_CONFIG = SimpleNamespace(quantization="mxfp4", word_embeddings_untied_by_checkpoint=False)


def refusal_of(attempt, *args):
    try:
        attempt(*args)
    except Refusal as error:
        return error.found
    return None


class Model(torch.nn.Module):
    """Its layers have biases, and stand side by side. The plain ones run in FP8."""

    def __init__(self, shape=PLAIN, count=1, **arguments):
        super().__init__()
        self.shape, built = shape, get_current_vllm_config().compilation_config
        if shape.family == "plain":
            arguments |= {"has_bias": True, "qat_activation_key": kMxfp8Dynamic}
        self.runners = torch.nn.ModuleList(
            standalone.build(f"{len(built.static_forward_context)}.experts", shape, **arguments)
            for _ in range(count)
        )
        with torch.device(DEVICE):
            record_metadata_for_reloading(self)

    @property
    def claimed(self):
        return [runner.routed_experts.quant_method.claimed for runner in self.runners]

    def tensors(self, seed):
        sizes = self.shape.experts, self.shape.hidden, self.shape.intermediate
        return [
            oracle.checkpoint(*sizes, bias=True, seed=10 * seed + index, device=DEVICE)
            for index in range(len(self.runners))
        ]

    def named(self, checkpoint):
        for index, tensors in enumerate(checkpoint):
            if self.shape is GPT_OSS:
                yield f"{index}/", Weights(**tensors)
                continue
            gate, up = tensors["w13_bias"].chunk(2, 1)
            for name, biases in (("gate", gate), ("up", up), ("down", tensors["w2_bias"])):
                yield from ((f"{index}/{at}.{name}_proj.bias", b) for at, b in enumerate(biases))
            yield from by_expert(Weights(**tensors), f"{index}/")

    def load_weights(self, named):
        for name, tensor in named:
            index, rest = name.split("/")
            runner = self.runners[int(index)]
            if self.shape is GPT_OSS:
                loaders.load(runner, GPT_OSS, tensor)
            else:
                list(runner.load_weights([(rest, tensor)]))

    def start(self, checkpoint=None, mode="auto"):
        self.load_weights(self.named(checkpoint or self.tensors(0)))
        with mock.patch.dict(os.environ, VLLM_RELOAD_MODE=mode):
            process_weights_after_loading(self, MODEL_CONFIG, torch.device(DEVICE))
        return self

    def inputs(self, rows, seed=0):
        generator = torch.Generator().manual_seed(seed)
        sizes = self.shape.hidden, self.shape.experts
        x, logits = (torch.randn(rows, size, generator=generator).to(DEVICE) for size in sizes)
        return x.bfloat16(), logits

    def forward(self, x, logits):
        return torch.stack([runner(x.clone(), logits) for runner in self.runners])

    def wanted(self, checkpoint, x, logits):
        chosen, ids = logits.double().topk(self.shape.top_k)
        activation = oracle.GPT_OSS if self.shape is GPT_OSS else oracle.SWIGLU
        call = x, ids, chosen.softmax(1)
        return torch.stack([oracle.layer(tensors, activation, *call) for tensors in checkpoint])

    def fault(self):
        return self.claimed[0]._runtime.ledger.fault()
