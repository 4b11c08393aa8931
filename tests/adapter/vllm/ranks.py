"""One rank of vLLM's real expert layers: its factory, loader, router and all-reduce."""

from unittest import mock

import torch
import vllm
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from dsv41_moe.adapter.engine import LayerShape, Rank, Weights
from dsv41_moe.adapter.vllm import loaders, standalone
from dsv41_moe.kernels.moe import Experts
from tests import oracle

EXPERTS, HIDDEN, TOP_K, ROWS = 8, 256, 3, 37
# Two ranks get 288 columns each of DeepSeek's, and 96 and 64 of gpt-oss's.
FAMILIES = {
    "deepseek": (576, oracle.DEEPSEEK),
    "gpt-oss": (160, oracle.GPT_OSS),
    "plain": (192, oracle.SWIGLU),
}
ROUTED_SCALE, SHARED_GAIN = 1.5, 0.5


class SharedExpert(torch.nn.Module):
    """Each rank gives its share of SHARED_GAIN times the input."""

    def __init__(self, ranks):
        super().__init__()
        self.ranks = ranks

    def forward(self, x):
        return x * (SHARED_GAIN / self.ranks)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(str(operator))
        return operator(*args, **kwargs or {})


def _short_path(runner, x, logits):
    """What a call does on its way to our kernels, and how it compares with vLLM's own way."""
    layer = runner.routed_experts
    method, kernel = layer.quant_method, layer.quant_method.moe_kernel
    weights, ids = runner.router.select_experts(x, logits)
    with mock.patch.object(Experts, "__call__"), Operators() as operators:
        layer.forward_modular(x, weights, ids)
    short = runner(x.clone(), logits)
    with mock.patch.object(type(method), "apply", Mxfp4MoEMethod.apply):
        modular = runner(x.clone(), logits)
    return {
        "operators": operators.seen,
        "same_bits": torch.equal(short, modular),
        "answers": (
            (method.is_monolithic, kernel.is_monolithic),
            (method.mk_can_overlap_shared_experts, kernel.can_overlap_shared_experts),
            (method.topk_indices_dtype, kernel.prepare_finalize.topk_indices_dtype()),
        ),
        "no_rows": layer.forward_modular(x[:0], weights[:0], ids[:0]).shape == (0, HIDDEN),
    }


def _run(name, family, ranks, edit=None):
    device = current_platform.device_type
    intermediate, activation = FAMILIES[family]
    shape = LayerShape(family, EXPERTS, HIDDEN, intermediate, TOP_K)
    tensors = oracle.checkpoint(
        EXPERTS, HIDDEN, intermediate, bias=family == "gpt-oss", device=device
    )
    if edit:
        edit(tensors)
    generator = torch.Generator(device).manual_seed(0)
    x, logits, steer = (
        torch.randn(size, generator=generator, device=device)
        for size in ((ROWS, HIDDEN), (ROWS, EXPERTS), (EXPERTS,))
    )
    x, arguments = x.bfloat16(), {}
    if family == "deepseek":
        arguments = {
            "scoring_func": "sqrtsoftplus",
            "e_score_correction_bias": steer,
            "routed_scaling_factor": ROUTED_SCALE,
            "shared_experts": SharedExpert(ranks),
        }
        scores = logits.double().exp().log1p().sqrt()
        ids = (scores + steer).topk(TOP_K).indices
        chosen = scores.gather(1, ids)
        weights = ROUTED_SCALE * chosen / chosen.sum(1, keepdim=True)
        wanted = oracle.layer(tensors, activation, x, ids, weights) + SHARED_GAIN * x
    else:
        chosen, ids = logits.double().topk(TOP_K)
        wanted = oracle.layer(tensors, activation, x, ids, chosen.softmax(1))

    runner = standalone.build(f"{name}.layers.0.experts", shape, **arguments)
    layer = runner.routed_experts
    loaders.load(runner, shape, Weights(**tensors))
    loaded = layer.w13_weight.data_ptr(), layer.w2_weight.data_ptr()
    layer.quant_method.process_weights_after_loading(layer)
    report = layer.quant_method.claimed.report()
    got = runner(x.clone(), logits)
    short_path = _short_path(runner, x, logits)
    logits[0], logits[1], logits[2], logits[3, 1:] = torch.nan, torch.inf, -torch.inf, torch.nan
    unharmed = torch.equal(runner(x.clone(), logits)[4:], got[4:])
    return {
        "not_finite": (unharmed, int(layer.quant_method.claimed.converted().workspace.fault)),
        **short_path,
        "release": vllm.__version__,
        "error": oracle.error(got, wanted),
        "precision": report.precision,
        "backend": report.backend,
        "in_place": loaded == (layer.w13_weight.data_ptr(), layer.w2_weight.data_ptr()),
        "engine_owns_all": report.weight_bytes
        == sum(part.nbytes for key, part in layer.named_parameters() if key.startswith("w")),
    }


def _widen_last_shard(tensors):
    tensors["w13_scale"][-1, -1, 1] -= 20


def _run_all(place, ranks):
    place.folder.mkdir(exist_ok=True)
    with standalone.rank(place, ROWS):
        results = {family: _run(family, family, ranks) for family in FAMILIES}
        return results | {"wide": _run("wide", "deepseek", ranks, _widen_last_shard)}


def run_layers(folder, index, setups):
    """For each setup that has a rank of this index."""
    load_general_plugins()
    return {
        name: _run_all(Rank(folder / name, index, ranks, expert_parallel), ranks)
        for name, (ranks, expert_parallel) in setups.items()
        if index < ranks
    }
