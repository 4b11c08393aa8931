"""What a checkpoint's `quantization_config` says of its routed experts."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from dsv41_moe.adapter.planning.launch import Format

_ROUTED = re.compile(r"(?<!shared_)experts|RoutedExperts|FusedMoE")


class Stored(NamedTuple):
    format: Format | None
    """None if they are not MXFP4."""
    asks_for_fp8: bool = False
    """Of their activations."""
    roundable: bool = False
    """Whether an engine can round them to MXFP4 as it loads them."""
    grounds: Mapping[str, object] = {}
    """The values by which they are not MXFP4."""


class _Scheme(msgspec.Struct):
    """How compressed-tensors quantises a tensor. It reads names in any letter case."""

    type: str = ""
    num_bits: int | None = None
    group_size: int | None = None
    strategy: str | None = None
    dynamic: bool | Literal["local"] | None = None

    def __post_init__(self) -> None:
        self.type, self.strategy = self.type.lower(), self.strategy and self.strategy.lower()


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
    weights, inputs = (
        msgspec.convert(group.get(key) or {}, _Scheme) for key in ("weights", "input_activations")
    )
    grounds = {"type": weights.type, "num_bits": weights.num_bits, "group_size": weights.group_size}
    if tuple(grounds.values()) != ("float", 4, 32):
        roundable = weights.type == "float" and weights.group_size != 32
        return Stored(None, roundable=roundable, grounds=grounds)
    fp8 = (inputs.type, inputs.num_bits, inputs.dynamic) == ("float", 8, True)
    return Stored("compressed-tensors", fp8 and inputs.strategy in ("token", "group"))


def _quark(config: dict[str, Any]) -> Stored:
    by_layer = _object(config.get("layer_quant_config")).items()
    named = (scheme for pattern, scheme in by_layer if _ROUTED.search(pattern))
    scheme = _object(next(named, config.get("global_quant_config")))
    weight, inputs = (_object(scheme.get(key)) for key in ("weight", "input_tensors"))
    dtype, group = weight.get("dtype"), weight.get("group_size")
    if (dtype, group) != ("fp4", 32):
        roundable = dtype in ("fp8_e4m3", "fp4") and group != 32
        return Stored(None, roundable=roundable, grounds={"dtype": dtype, "group_size": group})
    fp8 = inputs.get("dtype") == "fp8_e4m3"
    if fp8 and inputs.get("is_dynamic"):  # which the engine rejects
        return Stored(None, grounds={"FP8 inputs with is_dynamic": inputs["is_dynamic"]})
    return Stored("quark", fp8)


def _fp8(config: dict[str, Any], model_type: str, expert_dtype: str) -> Stored:
    if model_type.startswith("deepseek_v4"):
        config = {"expert_dtype": "fp4", **config}
        config["expert_dtype"] = expert_dtype or config["expert_dtype"]
        if config["expert_dtype"] == "fp4" and str(config.get("moe_quant_algo")).upper() != "NVFP4":
            return Stored("deepseek", True)
    elif config.get("routed_experts_quant_method") == "mxfp4":
        return Stored("routed_experts_quant_method")
    elif config.get("store_dtype", config.get("expert_dtype")) == "mxfp4":
        return Stored("store_dtype")
    keys = "expert_dtype", "moe_quant_algo", "routed_experts_quant_method", "store_dtype"
    return Stored(None, roundable=True, grounds={key: config[key] for key in keys if key in config})


def stored(config: dict[str, Any], model_type: str, expert_dtype: str) -> Stored:
    """The last two are from outside the `quantization_config`. It may raise a ValidationError."""
    match str(config.get("quant_method") or "").lower():
        case "fp8" | "deepseek_v4_fp8":
            return _fp8(config, model_type, expert_dtype)
        case "mxfp4" | "gpt_oss_mxfp4":
            return Stored("gpt-oss" if model_type == "gpt_oss" else "mxfp4")
        case "compressed-tensors" | "compressed_tensors":
            return _compressed_tensors(config)
        case "quark":
            return _quark(config)
        case "auto-round" | "inc":
            mxfp4 = "mx_fp" in str(config.get("data_type")) and config.get("bits") == 4
            grounds = {key: config.get(key) for key in ("data_type", "bits")}
            return Stored("inc" if mxfp4 else None, grounds=grounds)
        case method:
            return Stored(None, roundable=method in ("", "modelopt", "modelopt_fp4"))
