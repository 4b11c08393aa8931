"""The places where we hook SGLang's layers and models."""

import logging
from functools import partial
from typing import Any

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.utils import is_layer_skipped
from sglang.srt.runtime_context import get_parallel

from dsv41_moe.adapter.drift.inspection import Inspection
from dsv41_moe.adapter.drift.patch import Function, Hooks
from dsv41_moe.adapter.layer import Register, obstacles, refusal, was_declined
from dsv41_moe.adapter.sglang import audit, formats, translate
from dsv41_moe.adapter.sglang.method import Dsv41Method, run_experts
from dsv41_moe.adapter.sglang.target import LAYER, POOL, QUANTIZATION, RUNNER

logger = logging.getLogger("sglang.dsv41_moe")


def hooks(inspection: Inspection) -> Hooks:
    register = Register(inspection, logger)
    return {
        f"{QUANTIZATION}.fp8.Fp8Config.get_quant_method": partial(_claim_fp8, register),
        f"{QUANTIZATION}.mxfp4.Mxfp4Config.get_quant_method": partial(_claim_mxfp4, register),
        f"{POOL}.FusedOpPool.get_fused_func": partial(_look_up, register),
        f"{LAYER}.FusedMoE.__init__": partial(_after_building, register),
        f"{RUNNER}.ModelRunner.maybe_precompile_model_kernels_after_loading": partial(
            _after_loading, register
        ),
        "sglang.srt.lora.layers.FusedMoEWithLoRA.__init__": _before_lora,
    }


def _claim(register: Register, layer: Any, *, in_fp8_checkpoint: bool) -> Dsv41Method | None:
    claimed = register.claim(layer, translate.describe, get_parallel().tp_group)
    return Dsv41Method(claimed, in_fp8_checkpoint=in_fp8_checkpoint) if claimed else None


def _claim_fp8(register: Register, stock: Function, config: Any, layer: Any, prefix: str) -> Any:
    """The stock methods are not built: theirs can fail for want of a library that we do not use."""
    ours = isinstance(layer, FusedMoE) and config.is_fp4_experts
    if not ours or is_layer_skipped(prefix, config.ignored_layers, config.packed_modules_mapping):
        return stock(config, layer, prefix)
    return _claim(register, layer, in_fp8_checkpoint=True) or stock(config, layer, prefix)


def _claim_mxfp4(register: Register, stock: Function, config: Any, layer: Any, prefix: str) -> Any:
    if not (isinstance(layer, FusedMoE) and config.is_checkpoint_mxfp4_serialized):
        return stock(config, layer, prefix)
    return _claim(register, layer, in_fp8_checkpoint=False) or stock(config, layer, prefix)


def _look_up(register: Register, stock: Function, dispatch_name: str, runner_name: str) -> Any:
    """The pool takes no second entry for a key, and fills itself as modules are imported."""
    if not formats.is_mxfp4_entry(dispatch_name, runner_name):
        return stock(dispatch_name, runner_name)

    def either(dispatched: Any, weights: Any, config: Any) -> Any:
        run = stock(dispatch_name, runner_name) if was_declined(config.layer) else run_experts
        return run(dispatched, weights, config)

    return run_experts if register.strict else either


def _after_building(
    register: Register, stock: Function, layer: Any, /, *args: Any, **kwargs: Any
) -> None:
    stock(layer, *args, **kwargs)
    audit.examine(translate.name_of(layer), layer, register.strict)  # ahead of minutes of loading


def _after_loading(register: Register, stock: Function, runner: Any) -> Any:
    report = audit.report(runner.model, register.strict)
    register.enter(runner.model, report, log=get_parallel().tp_rank == 0)
    return stock(runner)


def _before_lora(stock: Function, wrapper: Any, base_layer: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(base_layer.quant_method, Dsv41Method):
        obstacle = obstacles.mode("LoRA on experts", "leave them out of --lora-target-modules")
        raise refusal(translate.name_of(base_layer), obstacle)
    stock(wrapper, base_layer, *args, **kwargs)
