"""Attempts on vLLM's real layer, gathered so that few processes need to import it."""

from dataclasses import replace
from functools import partial
from itertools import product
from unittest import mock

import torch
from vllm import EngineArgs
from vllm.config.utils import hash_factors
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.layers.quantization import mxfp4
from vllm.model_executor.model_loader import utils
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser

from dsv41_moe.adapter.drift.patch import Patch, patched
from dsv41_moe.adapter.engine import LayerShape, Rank, Weights
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.vllm import audit, loaders, standalone, variants
from dsv41_moe.adapter.vllm.target import VLLM
from dsv41_moe.kernels.refusal import Refusal
from tests import oracle
from tests.adapter.flags import unknown_flags
from tests.adapter.vllm.ways_in import no_unquantized_search

SHAPE = LayerShape("plain", 4, 64, 64, 2)
DEEPSEEK = replace(SHAPE, family="deepseek")


def _loaded(name, edit=lambda tensors: None):
    tensors = oracle.checkpoint(SHAPE.experts, SHAPE.hidden, SHAPE.intermediate)
    edit(tensors)
    runner = standalone.build(f"{name}.experts", SHAPE)
    loaders.load(runner, SHAPE, Weights(**tensors))
    return runner.routed_experts


def _converted(name, edit=lambda tensors: None):
    layer = _loaded(name, edit)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def _call(layer):
    x, ids, weights = oracle.inputs(3, SHAPE.hidden, SHAPE.experts, SHAPE.top_k)
    layer.forward_modular(x, weights, ids)


def _replace_weights(name):
    layer = _converted(name)
    layer.w2_weight.data = layer.w2_weight.clone()
    _call(layer)


def _convert_twice(name):
    layer = _converted(name)
    layer.quant_method.process_weights_after_loading(layer)


def _around_the_hook(name):
    layer = _converted(name)
    layer.quant_method = object.__new__(mxfp4.Mxfp4MoEMethod)
    audit.report(torch.nn.ModuleDict({name: layer}))


def _fuse_shared(name):
    with mock.patch.object(ExpertMapManager, "_init_aiter_shared_experts_topK_buffer"):  # on a GPU
        standalone.build(name, SHAPE, n_shared_experts=1, fuse_shared_experts=True)


def _cases(config):
    def built(shape=SHAPE, **arguments):
        return lambda name: standalone.build(name, shape, **arguments)

    def configured(section, **values):
        def build(name):
            with mock.patch.multiple(section, **values):
                standalone.build(name, SHAPE)

        return build

    return {
        "backend": configured(config.kernel_config, moe_backend="marlin"),
        "monokernel": configured(config.kernel_config, monokernel=True),
        "passthrough": configured(config.parallel_config, all2all_backend="passthrough"),
        "offload": configured(config.offload_config.uva, cpu_offload_gb=1),
        "sharded_state": configured(config.load_config, load_format="sharded_state"),
        "elastic": configured(config.parallel_config, enable_elastic_ep=True),
        "lora": configured(config, lora_config=mock.Mock(target_modules=None)),
        "weight_on_input": built(apply_router_weight_on_input=True),
        "fused_shared": _fuse_shared,
        "gelu": built(activation="gelu"),
        "alpha": built(swiglu_alpha=1.5),
        "half": built(params_dtype=torch.float16),
        "split_group": built(LayerShape("plain", 4, 64, 48, 2)),
        "unloaded": partial(
            _converted, edit=lambda tensors: tensors.update(w2_scale=tensors["w2_scale"][:0])
        ),
        "nan": partial(_converted, edit=lambda tensors: tensors["w2_scale"][2, 5].fill_(255)),
        "unconverted": lambda name: _call(_loaded(name)),
        "unconverted_at_audit": lambda name: utils.finalize_model_weights(_loaded(name)),
        "replaced": _replace_weights,
        "converted_twice": _convert_twice,
        "around_the_hook": _around_the_hook,
    }


def _refusal(attempt, *args):
    try:
        attempt(*args)
    except Refusal as error:
        return error
    return None


def everything(folder):
    """Each case's refusal, of a layer that is named after the case, and the compile keys."""
    load_general_plugins()
    with standalone.rank(Rank(folder), 8) as config:
        found = {name: _refusal(case, name) for name, case in _cases(config).items()}
        flags = unknown_flags("vllm", EngineArgs.add_cli_args(FlexibleArgumentParser()))
        return found | {"unknown flags": flags, "keys": _compile_keys(config)}


def switching(folder):
    """vLLM's hook, compile key and methods: as the plugin leaves them, patched, and unpatched."""
    stock_hook = RoutedExperts._get_quant_method
    load_general_plugins()
    patch, states = Patch(VLLM, Settings(backend="reference")), {}
    with standalone.rank(Rank(folder), 8) as config:
        for step, act in (
            ("loaded", lambda: None),
            ("applied", patch.apply),
            ("again", patch.apply),
            ("undone", patch.undo),
        ):
            act()
            methods = {}
            for kind, arguments in (("mxfp4", {}), ("bf16", {"quant_config": None})):
                with variants.no_backend_search(), no_unquantized_search():
                    layer = standalone.build(f"{step}.{kind}", SHAPE, **arguments).routed_experts
                methods[kind] = type(layer.quant_method).__name__
            hooked = RoutedExperts._get_quant_method is not stock_hook
            states[step] = {"hooked": hooked, "key": set(config.compile_factors()), **methods}
        with mock.patch.dict(vars(utils)):
            del utils.finalize_model_weights
            lacking = _refusal(patch.apply), RoutedExperts._get_quant_method is not stock_hook
        return states | {"levels": _levels(), "lacking a symbol": lacking}


def _levels():
    """At each level, the report or the refusal for our layer beside one of two other kinds."""
    others = {"half": {"params_dtype": torch.float16}, "bf16": {"quant_config": None}}
    found = {}
    with variants.no_backend_search(), no_unquantized_search():
        for strict, (kind, arguments) in product(range(3), others.items()):
            name = f"{kind}{strict}"
            with patched(VLLM, Settings(backend="reference", strict=strict)):
                try:
                    other = standalone.build(f"{name}.other", SHAPE, **arguments).routed_experts
                    model = torch.nn.ModuleDict({"ours": _converted(name), name: other})
                    report = audit.report(model, strict)
                    found[name] = type(other.quant_method).__name__, report.declined
                except Refusal as refusal:
                    found[name] = refusal.found
    return found


def _compile_keys(config):
    """Our part of vLLM's compile key, for models that differ in one thing each."""
    keys = {}
    for name, shape, arguments, widen in (
        ("first", DEEPSEEK, {}, 0),
        ("limit", DEEPSEEK, {"swiglu_limit": 3.0}, 0),
        ("precision", DEEPSEEK, {}, 20),
        ("top-k", replace(DEEPSEEK, top_k=3), {}, 0),
        ("again", DEEPSEEK, {}, 0),
    ):
        config.compilation_config.static_forward_context.clear()
        tensors = oracle.checkpoint(shape.experts, shape.hidden, shape.intermediate)
        tensors["w13_scale"][0, 0, 1] -= widen
        runner = standalone.build("layers.0.experts", shape, **arguments)
        loaders.load(runner, shape, Weights(**tensors))
        runner.routed_experts.quant_method.process_weights_after_loading(runner.routed_experts)
        ours = config.compile_factors()["dsv41_moe"]
        keys[name] = ours, hash_factors(ours)
    return keys
