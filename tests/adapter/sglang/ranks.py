"""SGLang's real expert layers, at every rank in turn: its loaders, router and dispatcher."""

from contextlib import contextmanager, nullcontext
from pkgutil import resolve_name
from traceback import format_exc
from types import SimpleNamespace
from unittest import mock

import sglang
import torch
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_parallel
from torch.utils._python_dispatch import TorchDispatchMode

from dsv41_moe.adapter.checkpoints import shell
from dsv41_moe.adapter.engine import LayerShape, Rank, Weights
from dsv41_moe.adapter.sglang import loaders, standalone
from tests import oracle

EXPERTS, HIDDEN, TOP_K, ROWS = 8, 96, 3, 37
FAMILIES = {
    "deepseek": (2304, oracle.DEEPSEEK),
    "gpt-oss": (2880, oracle.GPT_OSS),
    "plain": (256, oracle.SWIGLU),
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@contextmanager
def as_rank(number=0, ranks=1, ep_size=1, **flags):
    """With no other process to talk to."""
    with (
        standalone.configured(number, ranks, ep_size, **flags),
        get_parallel().override(tp_group=SimpleNamespace(world_size=ranks, ranks=range(ranks))),
    ):
        yield


def loaded(name, shape, tensors, **arguments):
    return fill(standalone.build(name, shape, **arguments), shape, tensors)


def fill(layer, shape, tensors):
    loaders.load(layer, shape, Weights(**tensors))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def run_each(folder, targets):
    """By target, its result or its traceback. One process spares each the import of SGLang."""
    results = {}
    for index, target in enumerate(targets):
        (folder / str(index)).mkdir()
        try:
            results[target] = resolve_name(f"{__package__}.{target}")(folder / str(index)), None
        except Exception:
            results[target] = None, format_exc()
        torch.set_default_dtype(torch.float32)
    return results


def _checkpoint(shape):
    sizes = shape.experts, shape.hidden, shape.intermediate
    return oracle.checkpoint(*sizes, bias=shape.family == "gpt-oss", device=DEVICE)


def _summed(family, ranks, ep_size, intermediate=None, **flags):
    usual, activation = FAMILIES[family]
    shape = LayerShape(family, EXPERTS, HIDDEN, intermediate or usual, TOP_K)
    tensors = _checkpoint(shape)
    x, ids, weights = oracle.inputs(ROWS, HIDDEN, shape.experts, TOP_K, device=DEVICE)
    ids[-1], ids[0, 1] = -1, -1
    total, kept, reports = 0, x.clone(), set()
    for number in range(ranks):
        with as_rank(number, ranks, ep_size, **flags):
            layer = loaded(family, shape, tensors, inplace=True)
            total += layer(x, StandardTopKOutput(weights, ids, None)).double()
        spec, report = layer.quant_method.claimed.spec, layer.quant_method.claimed.report()
        owned = sum(part.nbytes for part in layer.parameters()) == report.weight_bytes
        reports.add((spec.experts, spec.intermediate, report.precision, report.backend, owned))
    assert torch.equal(x, kept)
    return oracle.error(total, oracle.layer(tensors, activation, x, ids, weights)), reports


def run_layers(cases):
    """For each case, the error of the sum over its ranks, and what the ranks' layers are like."""
    load_plugins()
    results = {name: _summed(*arguments, **flags) for name, (arguments, flags) in cases.items()}
    return results | {
        "release": sglang.__version__,
        "not finite": _not_finite(),
        "draft": _draft(),
        "calls": _calls(),
    }


def _draft():
    """The error of a DSpark layer, loaded by the draft's own loader."""
    from sglang.srt.models import deepseek_v4_dspark as dspark

    shape = LayerShape("deepseek", EXPERTS, HIDDEN, 96, TOP_K)
    tensors = _checkpoint(shape)
    x, ids, weights = oracle.inputs(ROWS, HIDDEN, EXPERTS, TOP_K, device=DEVICE)
    with as_rank(), mock.patch.object(dspark, "_dspark_stage_config", lambda config: config):
        layer = standalone.build("stages.0.mlp.experts", shape)
        named = loaders.deepseek_tensors(Weights(**tensors))
        shell(
            dspark.DeepseekV4ForCausalLMDSpark,
            stages=torch.nn.ModuleList([shell(mlp=shell(experts=layer))]),
            config=SimpleNamespace(n_routed_experts=EXPERTS),
            num_fused_shared_experts=0,
            confidence_head=None,
            post_load_weights=mock.Mock(),
        ).load_weights((name.replace("layers", "mtp"), tensor) for name, tensor in named)
        layer.quant_method.process_weights_after_loading(layer)
        got = layer(x, StandardTopKOutput(weights, ids, None))
    return oracle.error(got, oracle.layer(tensors, oracle.DEEPSEEK, x, ids, weights))


def _not_finite():
    """The fault word after the softmax router has met logits that are not finite."""
    shape = LayerShape("gpt-oss", EXPERTS, HIDDEN, 96, TOP_K)
    x, logits = (torch.ones(4, width, device=DEVICE) for width in (HIDDEN, EXPERTS))
    logits[0], logits[1], logits[2], logits[3, 1:] = torch.nan, torch.inf, -torch.inf, torch.nan
    with as_rank():
        layer = loaded("not finite", shape, _checkpoint(shape))
        layer(x.bfloat16(), standalone.router(layer)(x.bfloat16(), logits.bfloat16())).cpu()
    return int(layer.quant_method.claimed.converted().workspace.fault)


def run_wide(folder, number):
    """One of two real ranks, of which only the last has scales too far apart for FP8."""
    shape = LayerShape("deepseek", EXPERTS, HIDDEN, 576, TOP_K)
    tensors = _checkpoint(shape)
    tensors["w13_scale"][-1, -1, 1] -= 20
    with standalone.rank(Rank(folder, number, 2), ROWS):
        return loaded("wide", shape, tensors).quant_method.claimed.report().precision


class _Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.seen.append(str(operator))
        return operator(*args, **(kwargs or {}))


def _calls():
    """At an expert-parallel rank: the torch operators of the layer's call and of the bare one."""
    shape = LayerShape("deepseek", EXPERTS, HIDDEN, 96, TOP_K)
    x, ids, weights = oracle.inputs(ROWS, HIDDEN, EXPERTS, TOP_K, device=DEVICE)
    with as_rank(1, 2, 2):
        layer, routes = (
            loaded("calls", shape, _checkpoint(shape)),
            StandardTopKOutput(weights, ids, None),
        )
        with _Operators() as bare:
            wanted = layer.quant_method.claimed.run(x, ids, weights)
        with _Operators() as whole:
            layer(x, routes)
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)(x, routes)
        empty = layer(x[:0], StandardTopKOutput(weights[:0], ids[:0], None))
    return whole.seen, bare.seen, torch.equal(compiled, wanted), tuple(empty.shape)


def run_deepseek_block(folder):
    """V4.1's own block around our layer: its error, and what rows that are not finite do."""
    from sglang.srt.models import deepseek_v2

    shape, scale = LayerShape("deepseek", 384, 256, 96, 6), 1.5
    config = SimpleNamespace(
        model_type="deepseek_v41",
        architectures=["DeepseekV4ForCausalLM"],
        hidden_size=shape.hidden,
        hidden_act="silu",
        swiglu_limit=10.0,
        moe_intermediate_size=shape.intermediate,
        n_routed_experts=shape.experts,
        n_shared_experts=1,
        num_experts_per_tok=shape.top_k,
        n_group=1,
        topk_group=1,
        topk_method="noaux_tc",
        scoring_func="sqrtsoftplus",
        norm_topk_prob=True,
        routed_scaling_factor=scale,
    )
    quantization = standalone.family_arguments("deepseek")["quant_config"]
    quantization.ignored_layers = ["mlp.shared_experts"]
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    tensors, x = _checkpoint(shape), torch.randn(ROWS, shape.hidden, device=DEVICE)
    with standalone.rank(Rank(folder), ROWS):
        with torch.device(DEVICE):
            block = deepseek_v2.DeepseekV2MoE(config, 0, quantization, "mlp", is_deepseek_v4=True)
        for name, parameter in block.named_parameters():
            if not name.startswith("experts"):
                parameter.normal_(std=0.05)
        loaders.load(block.experts, shape, Weights(**tensors))
        block.experts.quant_method.process_weights_after_loading(block.experts)
        if DEVICE == "cpu":  # its clamp is a CUDA kernel
            block.shared_experts.swiglu_limit = None
        shared = block.shared_experts(x).double()
        scores = block.gate(x).double().exp().log1p().sqrt()
        with mock.patch.object(deepseek_v2, "_is_cuda", True) if DEVICE == "cpu" else nullcontext():
            got, spoilt = block(x.clone()), x.clone()
            spoilt[0], spoilt[1] = torch.nan, torch.inf
            unharmed = torch.equal(block(spoilt)[2:], got[2:])
    fault = int(block.experts.quant_method.claimed.converted().workspace.fault)
    ids = (scores + block.gate.e_score_correction_bias).topk(shape.top_k).indices
    chosen = scores.gather(1, ids)
    routed = oracle.layer(tensors, oracle.DEEPSEEK, x, ids, chosen / chosen.sum(1, keepdim=True))
    return oracle.error(got, scale * routed + shared), unharmed, fault
