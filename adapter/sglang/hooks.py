"""The places where we hook SGLang."""

import logging
from functools import partial
from typing import Any

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.utils import is_layer_skipped
from sglang.srt.runtime_context import get_parallel

from dsv41_moe.adapter.drift.patch import Function, Hooks
from dsv41_moe.adapter.layer import Layer, Runtime, obstacles, refusal
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.sglang import audit, formats, translate
from dsv41_moe.adapter.sglang.method import Dsv41Method, run_experts
from dsv41_moe.adapter.sglang.target import LAYER, POOL, QUANTIZATION, RUNNER

logger = logging.getLogger("sglang.dsv41_moe")


def hooks(settings: Settings, checked: str) -> Hooks:
    """`checked` says what the checks found, for the log."""
    runtime = Runtime(settings)
    return {
        f"{QUANTIZATION}.fp8.Fp8Config.get_quant_method": partial(_claim_fp8, runtime),
        f"{QUANTIZATION}.mxfp4.Mxfp4Config.get_quant_method": partial(_claim_mxfp4, runtime),
        f"{POOL}.FusedOpPool.get_fused_func": _look_up,
        f"{LAYER}.FusedMoE.__init__": _after_building,
        f"{RUNNER}.ModelRunner.maybe_precompile_model_kernels_after_loading": partial(
            _after_loading, checked
        ),
        "sglang.srt.lora.layers.FusedMoEWithLoRA.__init__": _before_lora,
    }


def _claim_fp8(runtime: Runtime, stock: Function, config: Any, layer: Any, prefix: str) -> Any:
    """The stock methods are not built: theirs can fail for want of a library that we do not use."""
    ours = isinstance(layer, FusedMoE) and config.is_fp4_experts
    if not ours or is_layer_skipped(prefix, config.ignored_layers, config.packed_modules_mapping):
        return stock(config, layer, prefix)
    return Dsv41Method(Layer(translate.describe(layer), runtime), in_fp8_checkpoint=True)


def _claim_mxfp4(runtime: Runtime, stock: Function, config: Any, layer: Any, prefix: str) -> Any:
    if not (isinstance(layer, FusedMoE) and config.is_checkpoint_mxfp4_serialized):
        return stock(config, layer, prefix)
    return Dsv41Method(Layer(translate.describe(layer), runtime), in_fp8_checkpoint=False)


def _look_up(stock: Function, dispatch_name: str, runner_name: str) -> Any:
    """The pool takes no second entry for a key, and fills itself as modules are imported."""
    mxfp4 = formats.is_mxfp4_entry(dispatch_name, runner_name)
    return run_experts if mxfp4 else stock(dispatch_name, runner_name)


def _after_building(stock: Function, layer: Any, /, *args: Any, **kwargs: Any) -> None:
    stock(layer, *args, **kwargs)
    audit.our_layer(translate.name_of(layer), layer)  # ahead of minutes of loading


def _after_loading(checked: str, stock: Function, runner: Any) -> Any:
    report = audit.report(runner.model)
    if get_parallel().tp_rank == 0:
        report.log(logger, checked)
    return stock(runner)


def _before_lora(stock: Function, wrapper: Any, base_layer: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(base_layer.quant_method, Dsv41Method):
        obstacle = obstacles.mode("LoRA on experts", "leave them out of --lora-target-modules")
        raise refusal(translate.name_of(base_layer), obstacle)
    stock(wrapper, base_layer, *args, **kwargs)
