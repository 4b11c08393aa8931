"""What a checkpoint's `quantization_config` says of its routed experts."""

import re
from typing import Any, NamedTuple

from dsv41_moe.adapter.planning.launch import Format

_ROUTED = re.compile(r"(?<!shared_)experts|RoutedExperts|FusedMoE")


class Stored(NamedTuple):
    format: Format | None
    """None if they are not MXFP4."""
    asks_for_fp8: bool = False
    """Of their activations."""
    roundable: bool = False
    """Whether an engine can round them to MXFP4 as it loads them."""


def _object(value: object) -> dict[str, Any]:
    """Quark may give a list of stages, of which the first has the type of the elements."""
    first = value[0] if isinstance(value, list) and value else value
    return first if isinstance(first, dict) else {}


def _compressed_tensors(config: dict[str, Any]) -> Stored:
    """The group that names the experts counts, or else the one for all linear layers."""

    def rank(group: dict[str, Any]) -> tuple[bool, bool]:
        targets = str(group.get("targets"))
        return bool(_ROUTED.search(targets)), "Linear" in targets

    group = max(map(_object, _object(config.get("config_groups")).values()), key=rank, default={})
    weights, inputs = (_object(group.get(key)) for key in ("weights", "input_activations"))
    scheme = weights.get("type"), weights.get("num_bits"), weights.get("group_size")
    if scheme != ("float", 4, 32):
        return Stored(None, roundable=scheme[0] == "float" and scheme[2] != 32)
    fp8 = (inputs.get("type"), inputs.get("num_bits"), inputs.get("dynamic")) == ("float", 8, True)
    return Stored("compressed-tensors", fp8 and inputs.get("strategy") in ("token", "group"))


def _quark(config: dict[str, Any]) -> Stored:
    by_layer = _object(config.get("layer_quant_config")).items()
    named = (scheme for pattern, scheme in by_layer if _ROUTED.search(pattern))
    scheme = _object(next(named, config.get("global_quant_config")))
    weight, inputs = (_object(scheme.get(key)) for key in ("weight", "input_tensors"))
    dtype, group = weight.get("dtype"), weight.get("group_size")
    if (dtype, group) != ("fp4", 32):
        return Stored(None, roundable=dtype in ("fp8_e4m3", "fp4") and group != 32)
    fp8 = inputs.get("dtype") == "fp8_e4m3"
    rejected = fp8 and inputs.get("is_dynamic")  # by the engine
    return Stored(None if rejected else "quark", fp8)


def _fp8(config: dict[str, Any], model_type: str, expert_dtype: str) -> Stored:
    if model_type.startswith("deepseek_v4"):
        fp4 = (expert_dtype or config.get("expert_dtype", "fp4")) == "fp4"
        if fp4 and str(config.get("moe_quant_algo")).upper() != "NVFP4":
            return Stored("deepseek", True)
    elif config.get("routed_experts_quant_method") == "mxfp4":
        return Stored("routed_experts_quant_method")
    elif config.get("store_dtype", config.get("expert_dtype")) == "mxfp4":
        return Stored("store_dtype")
    return Stored(None, roundable=True)


def stored(config: dict[str, Any], model_type: str, expert_dtype: str) -> Stored:
    """The last two are from outside the `quantization_config`."""
    match config.get("quant_method"):
        case "fp8" | "deepseek_v4_fp8":
            return _fp8(config, model_type, expert_dtype)
        case "mxfp4" | "gpt_oss_mxfp4":
            return Stored("gpt-oss" if model_type == "gpt_oss" else "mxfp4")
        case "compressed-tensors":
            return _compressed_tensors(config)
        case "quark":
            return _quark(config)
        case "auto-round" | "inc":
            mxfp4 = "mx_fp" in str(config.get("data_type")) and config.get("bits") == 4
            return Stored("inc" if mxfp4 else None)
        case method:
            return Stored(None, roundable=method in (None, "modelopt", "modelopt_fp4"))
