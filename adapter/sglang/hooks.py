"""The places where we hook SGLang's layers and models."""

import logging
from contextlib import suppress
from functools import partial
from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.layers.quantization.utils import is_layer_skipped
from sglang.srt.runtime_context import get_parallel

from dsv41_moe.adapter.drift.classes import has_class
from dsv41_moe.adapter.drift.inspection import Inspection
from dsv41_moe.adapter.drift.patch import Function, Hooks
from dsv41_moe.adapter.layer import Register, obstacles, refusal, was_declined
from dsv41_moe.adapter.sglang import audit, formats, parameters, translate, updates
from dsv41_moe.adapter.sglang.calls import run_experts
from dsv41_moe.adapter.sglang.method import Dsv41DeepEPMethod, Dsv41Method
from dsv41_moe.adapter.sglang.target import LAYER, POOL, QUANTIZATION, RUNNER
from dsv41_moe.kernels.refusal import Refusal

_COMPRESSED = f"{QUANTIZATION}.compressed_tensors.compressed_tensors.CompressedTensorsConfig"

logger = logging.getLogger("sglang.dsv41_moe")


def hooks(inspection: Inspection) -> Hooks:
    register = Register(inspection, logger)
    return {
        f"{QUANTIZATION}.fp8.Fp8Config.get_quant_method": partial(_claim_fp8, register),
        f"{QUANTIZATION}.mxfp4.Mxfp4Config.get_quant_method": partial(_claim_mxfp4, register),
        f"{_COMPRESSED}.get_quant_method": partial(_claim_compressed, register),
        f"{POOL}.FusedOpPool.get_fused_func": partial(_look_up, register),
        f"{LAYER}.FusedMoE.__init__": partial(_after_building, register),
        f"{RUNNER}.ModelRunner.maybe_precompile_model_kernels_after_loading": partial(
            _after_loading, register
        ),
        "sglang.srt.lora.layers.FusedMoEWithLoRA.__init__": _before_lora,
        **updates.HOOKS,
    }


def _claim(register: Register, layer: Any, storage: parameters.Storage) -> Dsv41Method | None:
    claimed = register.claim(layer, translate.describe, get_parallel().tp_group)
    method = Dsv41DeepEPMethod if get_moe_a2a_backend().is_deepep() else Dsv41Method
    return method(claimed, storage) if claimed else None


def _claim_fp8(register: Register, stock: Function, config: Any, layer: Any, prefix: str) -> Any:
    """The stock methods are not built: theirs can fail for want of a library that we do not use."""
    ours = isinstance(layer, FusedMoE) and config.is_fp4_experts
    if not ours or is_layer_skipped(prefix, config.ignored_layers, config.packed_modules_mapping):
        return stock(config, layer, prefix)
    return _claim(register, layer, parameters.IN_FP8_CHECKPOINT) or stock(config, layer, prefix)


def _claim_mxfp4(register: Register, stock: Function, config: Any, layer: Any, prefix: str) -> Any:
    if isinstance(layer, FusedMoE) and config.is_checkpoint_mxfp4_serialized:
        return _claim(register, layer, parameters.MXFP4) or stock(config, layer, prefix)
    with suppress(NotImplementedError):  # SGLang's own failures here give no reason
        method = stock(config, layer, prefix)
        if method is not None or not isinstance(layer, LinearBase):
            return method
    raise Refusal(
        f"layer {prefix}: SGLang's mxfp4 method, online or not, has no {type(layer).__name__}",
        "gpt-oss, or a checkpoint in another MXFP4 format",
        "serve this model in vLLM",
    )


def _claim_compressed(
    register: Register, stock: Function, config: Any, layer: Any, prefix: str
) -> Any:
    if not (isinstance(layer, FusedMoE) and translate.is_compressed_mxfp4(config, layer, prefix)):
        return stock(config, layer, prefix)
    return _claim(register, layer, parameters.COMPRESSED_TENSORS) or stock(config, layer, prefix)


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
    try:
        stock(layer, *args, **kwargs)
    except RuntimeError as error:  # Quark's methods can fail first, for want of AMD's kernels
        config = getattr(layer, "quant_config", None)
        if register.strict and has_class(config, "quarkconfig") and formats.builds_mxfp4(config):
            raise refusal(translate.name_of(layer), translate.foreign_format(config)) from error
        raise
    audit.examine(translate.name_of(layer), layer, register.strict)  # ahead of minutes of loading


def _after_loading(register: Register, stock: Function, runner: Any) -> Any:
    report = audit.report(runner.model, register.strict)
    register.enter(runner.model, report, log=get_parallel().tp_rank == 0)
    for block in runner.model.modules():
        # On Blackwell, Kimi K3 would ask its experts for outputs that are not yet summed.
        if hasattr(block, "_defer_moe_finalize") and _is_ours(block.experts):
            block._defer_moe_finalize = False
    return stock(runner)


def _is_ours(layer: Any) -> bool:
    return isinstance(layer.quant_method, Dsv41Method)


def _before_lora(stock: Function, wrapper: Any, base_layer: Any, *args: Any, **kwargs: Any) -> None:
    if _is_ours(base_layer):
        obstacle = obstacles.mode("LoRA on experts", "leave them out of --lora-target-modules")
        raise refusal(translate.name_of(base_layer), obstacle)
    stock(wrapper, base_layer, *args, **kwargs)
