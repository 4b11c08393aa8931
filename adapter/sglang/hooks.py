"""The places where we hook SGLang's layers and models."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakSet

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.layers.quantization.utils import is_layer_skipped
from sglang.srt.runtime_context import get_parallel

from dsv41_moe.adapter.drift.classes import has_class
from dsv41_moe.adapter.drift.inspection import Inspection
from dsv41_moe.adapter.drift.patch import Function, Hooks
from dsv41_moe.adapter.layer import Register, obstacles, refusal
from dsv41_moe.adapter.sglang import audit, formats, parameters, translate, updates
from dsv41_moe.adapter.sglang.calls import run_experts
from dsv41_moe.adapter.sglang.method import Dsv41DeepEPMethod, Dsv41Method, method_of
from dsv41_moe.adapter.sglang.target import LAYER, POOL, QUANTIZATION, RUNNER
from dsv41_moe.kernels.refusal import Refusal

_COMPRESSED = f"{QUANTIZATION}.compressed_tensors.compressed_tensors.CompressedTensorsConfig"

Claim = Callable[[Any, parameters.Storage], Dsv41Method | None]

logger = logging.getLogger("sglang.dsv41_moe")


def hooks(inspection: Inspection) -> Hooks:
    register = Register(inspection, logger)
    methods: WeakSet[Dsv41Method] = WeakSet()
    claim = partial(_claim, register, methods)
    return {
        f"{QUANTIZATION}.fp8.Fp8Config.get_quant_method": partial(_claim_fp8, claim),
        f"{QUANTIZATION}.mxfp4.Mxfp4Config.get_quant_method": partial(_claim_mxfp4, claim),
        f"{_COMPRESSED}.get_quant_method": partial(_claim_compressed, claim),
        f"{POOL}.FusedOpPool.get_fused_func": partial(_look_up, register),
        f"{LAYER}.FusedMoE.__init__": partial(_after_building, register),
        f"{RUNNER}.ModelRunner.maybe_precompile_model_kernels_after_loading": partial(
            _after_loading, register
        ),
        "sglang.srt.lora.layers.FusedMoEWithLoRA.__init__": _before_lora,
        **updates.hooks(methods),
    }


def _claim(
    register: Register, methods: WeakSet[Dsv41Method], layer: Any, storage: parameters.Storage
) -> Dsv41Method | None:
    claimed = register.claim(layer, translate.describe, get_parallel().tp_group)
    if claimed is None:
        return None
    kind = Dsv41DeepEPMethod if get_moe_a2a_backend().is_deepep() else Dsv41Method
    methods.add(method := kind(claimed, storage))
    return method


def _claim_fp8(claim: Claim, stock: Function, config: Any, layer: Any, prefix: str) -> Any:
    """The stock methods are not built: theirs can fail for want of a library that we do not use."""
    ours = isinstance(layer, FusedMoE) and config.is_fp4_experts
    if not ours or is_layer_skipped(prefix, config.ignored_layers, config.packed_modules_mapping):
        return stock(config, layer, prefix)
    return claim(layer, parameters.IN_FP8_CHECKPOINT) or stock(config, layer, prefix)


def _claim_mxfp4(claim: Claim, stock: Function, config: Any, layer: Any, prefix: str) -> Any:
    if isinstance(layer, FusedMoE) and config.is_checkpoint_mxfp4_serialized:
        return claim(layer, parameters.MXFP4) or stock(config, layer, prefix)
    with suppress(NotImplementedError):  # SGLang's own failures here give no reason
        method = stock(config, layer, prefix)
        if method is not None or not isinstance(layer, LinearBase):
            return method
    raise Refusal(
        f"layer {prefix}: SGLang's mxfp4 method, online or not, has no {type(layer).__name__}",
        "gpt-oss, or a checkpoint in another MXFP4 format",
        "serve this model in vLLM",
    )


def _claim_compressed(claim: Claim, stock: Function, config: Any, layer: Any, prefix: str) -> Any:
    if not (isinstance(layer, FusedMoE) and translate.is_compressed_mxfp4(config, layer, prefix)):
        return stock(config, layer, prefix)
    return claim(layer, parameters.COMPRESSED_TENSORS) or stock(config, layer, prefix)


def _look_up(register: Register, stock: Function, dispatch_name: str, runner_name: str) -> Any:
    """The pool takes no second entry for a key, and fills itself as modules are imported."""
    if not formats.is_mxfp4_entry(dispatch_name, runner_name):
        return stock(dispatch_name, runner_name)

    def either(dispatched: Any, weights: Any, config: Any) -> Any:
        theirs = config.layer is not None and not method_of(config.layer)
        run = stock(dispatch_name, runner_name) if theirs else run_experts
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
        if hasattr(block, "_defer_moe_finalize") and method_of(block.experts):
            block._defer_moe_finalize = False
    return stock(runner)


def _before_lora(stock: Function, wrapper: Any, base_layer: Any, *args: Any, **kwargs: Any) -> None:
    if method_of(base_layer):
        remedy = "pass --lora-target-modules without gate_up_proj and down_proj"
        raise refusal(translate.name_of(base_layer), obstacles.mode("LoRA on experts", remedy))
    stock(wrapper, base_layer, *args, **kwargs)
