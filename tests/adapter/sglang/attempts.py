"""Things that must be refused or left alone, tried on SGLang's real layers."""

from argparse import ArgumentParser
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.layers.moe.moe_runner.base import FusedOpPool
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.layers.quantization.fp8 import Fp8Config, Fp8MoEMethod
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config, Mxfp4MoEMethod
from sglang.srt.lora.layers import FusedMoEWithLoRA
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

from dsv41_moe.adapter.drift.patch import Patch, patched
from dsv41_moe.adapter.engine import LayerShape, Weights
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.sglang import audit, loaders, standalone
from dsv41_moe.adapter.sglang.target import SGLANG
from dsv41_moe.kernels.refusal import Refusal
from tests import oracle
from tests.adapter.flags import unknown_flags
from tests.adapter.sglang.ranks import as_rank, loaded

SHAPE = LayerShape("deepseek", 4, 64, 64, 2)
GPT_OSS = LayerShape("gpt-oss", 4, 64, 64, 2)
X, IDS, WEIGHTS = oracle.inputs(3, 64, 4, 2)
ROUTES = StandardTopKOutput(WEIGHTS, IDS, None)
DEEPEP = {"moe_a2a_backend": "deepep", "deepep_mode": "normal"}
MEGAKERNEL = next(
    filter(partial(hasattr, ServerArgs), ("enable_megakernel", "enable_nvidia_megakernel"))
)
FLAGS = {
    "split_group": {"ranks": 4},
    "resolved": {"moe_runner_backend": "deep_gemm"},
    "low_latency": {"moe_a2a_backend": "deepep"},
    "fp8_dispatch": DEEPEP | {"deepep_dispatcher_output_dtype": "fp8"},
    "one_batch_overlap": DEEPEP | {"enable_single_batch_overlap": True},
    "no_deep_gemm": DEEPEP,
    **{name: {"moe_a2a_backend": name} for name in ("deepep_v2", "mooncake", "nixl", "pplx")},
    "megamoe": {"moe_a2a_backend": "megamoe"},
    "megakernel": {MEGAKERNEL: True},
    "paged": {"enable_paged_experts": True},
    "eplb": {"enable_eplb": True},
    "offload": {"cpu_offload_gb": 1},
    "sharded_state": {"load_format": "sharded_state"},
    "layered": {"load_format": "layered"},
    "weight_cache": {"weight_cache_mode": "client"},
}
ARGUMENTS = {
    "weight_on_input": {"apply_router_weight_on_input": True},
    "no_combine": {"no_combine": True},
    "shared": {"num_fused_shared_experts": 1},
    "gelu": {"activation": "gelu"},
    "situ": {"activation": "situ"},
    "alpha": {"gemm1_alpha": 1.5},
    "step": {"gemm1_clamp_limit": 7.0},
    "half": {"params_dtype": torch.float16},
    "online": {"quant_config": Mxfp4Config()},
}


def _checkpoint():
    return oracle.checkpoint(4, 64, 64)


def _built(name, **arguments):
    return standalone.build(name, SHAPE, **arguments)


def _unloaded(name):
    layer = _built(name)
    for shard in ("w1", "w3"):
        for expert in range(4):
            scales = layer.w13_weight_scale_inv
            scales.weight_loader(scales, torch.ones(64, 2), "weight_scale_inv", shard, expert)
    layer.quant_method.process_weights_after_loading(layer)


def _replaced(name):
    layer = loaded(name, SHAPE, _checkpoint())
    layer.w2_weight.data = layer.w2_weight.data.clone()
    layer(X, ROUTES)


def _reloaded(name):
    layer = loaded(name, SHAPE, _checkpoint())
    loaders.load(layer, SHAPE, Weights(**_checkpoint()))
    layer(X, ROUTES)


def _through_the_pool(layer, weights=None):
    runner = MoeRunner(MoeRunnerBackend.FLASHINFER_MXFP4, layer.moe_runner_config)
    return runner.run(StandardDispatchOutput(X, None, ROUTES), weights or layer).hidden_states


def _widened(name):
    config = standalone.family_arguments("deepseek")["quant_config"]
    config.dequant_fp4_to_fp8 = True
    _built(name, quant_config=config)


def _fp8_method(name):
    config = standalone.family_arguments("deepseek")["quant_config"]
    return _built(name, quant_method=Fp8MoEMethod(config))


def _around_the_layer(name):
    module = torch.nn.Module()
    module.quant_method = Mxfp4MoEMethod(name)
    audit.report(torch.nn.ModuleDict({name: module}))


CASES = {
    **dict.fromkeys(FLAGS, _built),
    **{name: partial(_built, **arguments) for name, arguments in ARGUMENTS.items()},
    "eplb": lambda name: standalone.build(name, GPT_OSS),
    "widened": _widened,
    "lora": lambda name: FusedMoEWithLoRA(_built(name), None),
    "unloaded": _unloaded,
    "unconverted": lambda name: _built(name)(X, ROUTES),
    "unconverted_at_audit": lambda name: audit.report(_built(name)),
    "replaced": _replaced,
    "reloaded": _reloaded,
    "given_a_method": _fp8_method,
    "around_the_layer": _around_the_layer,
    "pool_unconverted": lambda name: _through_the_pool(_built(name)),
    "pool_stock": lambda name: _through_the_pool(_built(name, quant_config=None)),
    "pool_other_weights": lambda name: _through_the_pool(
        loaded(name, SHAPE, _checkpoint()), _built("other")
    ),
}


def _refusal(attempt, name):
    with as_rank(**FLAGS.get(name, {})), pytest.raises(Refusal) as caught:
        attempt(name)
    return caught.value


def _multiplexed():
    """Only the oldest release has the flag."""
    if not hasattr(ServerArgs, "enable_pdmux"):
        return None
    with as_rank(enable_pdmux=True), pytest.raises(Refusal) as caught:
        _built("pdmux")
    return caught.value.found


def _fp8(fp4, ignored=None):
    config = Fp8Config(True, weight_block_size=[32, 32], ignored_layers=ignored)
    config.is_fp4_experts = fp4
    return config


def _others():
    """Each kind of layer's method, and the module of a stock entry of the pool."""
    configs = {"bf16": None, "fp8": _fp8(False), "ignored": _fp8(True, ["mlp.experts"])}
    methods = {
        kind: type(_built("mlp.experts", quant_config=config).quant_method).__name__
        for kind, config in configs.items()
    }
    return methods | {"pool": FusedOpPool.get_fused_func("none", "triton").__module__}


def everything():
    """Each case's refusal, of a layer that is named after the case, and what is left alone."""
    load_plugins()
    found = {name: _refusal(case, name) for name, case in CASES.items()}
    ServerArgs.add_cli_args(parser := ArgumentParser())
    found["unknown flags"] = unknown_flags("sglang", parser)
    found["pdmux"] = _multiplexed()
    with as_rank():
        layer = loaded("layer", SHAPE, _checkpoint())
        mimo = loaded("mimo", SHAPE, _checkpoint(), quant_config=_fp8(True))
        found |= {
            "others": _others(),
            "pool_agrees": torch.equal(_through_the_pool(layer), layer(X, ROUTES)),
            "mimo": mimo.quant_method.claimed.report().precision,
        }
    with as_rank(load_format="dummy"):
        layer = standalone.build("dummy", GPT_OSS)
        layer.quant_method.process_weights_after_loading(layer)
        return found | {"dummy": bool(layer(X, ROUTES).isfinite().all())}


def switching():
    """SGLang's method and pool entry: as the plugin leaves them, patched, and unpatched."""
    load_plugins()
    MoeRunner(MoeRunnerBackend.FLASHINFER_MXFP4, SimpleNamespace(silu_mul_keep_fp32=False))
    patch, states = Patch(SGLANG, Settings(backend="reference")), []
    with as_rank():
        for act in (lambda: None, patch.apply, patch.apply, patch.undo):
            act()
            entry = FusedOpPool.get_fused_func("none", "flashinfer_mxfp4")
            states.append((type(_built("layer").quant_method).__name__, entry.__name__))
        return states, _levels()


def _levels():
    """What becomes of layers that we cannot take, at the levels other than the default."""
    with patched(SGLANG, Settings(backend="reference", strict=0)):
        ours, half = loaded("ours", SHAPE, _checkpoint()), _built("half", params_dtype=torch.half)
        report = audit.report(torch.nn.ModuleDict({"ours": ours, "other": half}), strict=0)
        foreign = _fp8_method("foreign")
        stock_entry = {("none", "flashinfer_mxfp4"): lambda *_: SimpleNamespace(hidden_states=1)}
        with mock.patch.dict(FusedOpPool._fused_funcs, stock_entry):
            pool = [_through_the_pool(layer) for layer in (half, foreign)]
            pool.append(torch.equal(_through_the_pool(ours), ours(X, ROUTES)))
    with patched(SGLANG, Settings(backend="reference", strict=2)), pytest.raises(Refusal) as caught:
        _built("bf16", quant_config=None)
    return type(half.quant_method).__name__, report.declined, pool, caught.value.found
