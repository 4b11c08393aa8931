"""Which of vLLM's objects hold MXFP4 experts. It goes by names, so it works on any release."""

from typing import Any

from dsv41_moe.adapter.drift.classes import has_class
from dsv41_moe.adapter.planning.launch import Format

_TAKEN: dict[str, Format] = {
    "GptOssMxfp4MoEMethod": "gpt-oss",
    "Mxfp4MoEMethod": "mxfp4",
    "MarlinMxfp4MoEMethod": "mxfp4",  # DeepSeek V4.1's on Hopper, which only pads differently
    "PackedMxfp4MoEMethod": "compressed-tensors",
    "CompressedTensorsW4A4Mxfp4MoEMethod": "compressed-tensors",
    "CompressedTensorsW4A8Mxfp4MoEMethod": "compressed-tensors",
    "INCMxfp4MoEMethod": "inc",
    "QuarkOCP_MX_MoEMethod": "quark",
    "Mxfp4OnlineMoEMethod": "online",
}


def format_of(method: Any) -> Format | None:
    """Of an MXFP4 method that we can stand in for. A model's own subclass may do anything."""
    return _TAKEN.get(type(method).__name__)


def is_mxfp4(method: Any) -> bool:
    """Whether a quantisation method holds MXFP4 experts, in a format that we take or not."""
    if has_class(method, "hummingmoemethod"):
        from vllm.model_executor.layers.quantization.utils.humming.schema import (
            weight_schema_to_quant_key,
        )
        from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Static

        schema = method.force_weight_schema or method.weight_schema
        return bool(weight_schema_to_quant_key(schema, method.moe.in_dtype) == kMxfp4Static)
    named = has_class(method, "mxfp4") or getattr(method, "weight_dtype", None) == "mxfp4"
    return named and has_class(method, "moe")


def is_mega_moe(module: Any) -> bool:
    """DeepGEMM's megakernel holds experts in a module of its own, with no quantisation method."""
    return getattr(getattr(module, "weight_format", None), "name", None) == "mxfp4"


def holds_mxfp4(module: Any) -> bool:
    """For a module that is still being built, whose configuration comes before its method."""
    config = getattr(module, "quant_config", None)
    deepseek = getattr(config, "expert_dtype", None) == "fp4"
    return (
        has_class(config, "mxfp4config")
        or getattr(config, "store_dtype", None) == "mxfp4"
        or (deepseek and getattr(config, "moe_quant_algo", None) != "NVFP4")
        or is_mxfp4(getattr(module, "quant_method", None))
        or is_mega_moe(module)
    )
