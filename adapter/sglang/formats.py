"""Which of SGLang's objects hold MXFP4 experts. It goes by names, so it works on any release."""

from typing import Any

from dsv41_moe.adapter.drift.classes import has_class

POOL_ENTRY = "flashinfer_mxfp4"
"""The runner backend whose entry in the fused-op pool takes MXFP4 weights and no others."""


def is_mxfp4(method: Any) -> bool:
    """Whether a method or a scheme holds MXFP4 experts, in a format that we take or not."""
    wrapped = (getattr(method, name, None) for name in ("gpu_method", "base_method"))
    if any(inner is not None and is_mxfp4(inner) for inner in wrapped):
        return True
    if has_class(method, "hummingmoemethod"):
        schema = repr(method.force_weight_schema or method.weight_schema).lower()
        return "mxfp4" in schema or ("e2m1" in schema and "e8m0" in schema)
    named = has_class(method, "mxfp4") or has_class(method, "expertpack")
    return has_class(method, "moe") and (named or getattr(method, "is_fp4_expert", None) is True)


def mxfp4_holder(module: Any) -> Any:
    """The method or scheme through which a module holds MXFP4 experts, or None."""
    holders = (getattr(module, name, None) for name in ("scheme", "quant_method"))
    return next(filter(is_mxfp4, holders), None)


def is_mxfp4_scheme(scheme: Any) -> bool:
    """Of what a compressed-tensors checkpoint says of a layer, which is None if it ignores it."""
    weights = (scheme or {}).get("weights")
    found = [getattr(weights, key, None) for key in ("type", "num_bits", "strategy", "group_size")]
    return found == ["float", 4, "group", 32] and bool(getattr(weights, "symmetric", False))


def _is_quark_mxfp4(scheme: Any) -> bool:
    weights = scheme.get("weight") if isinstance(scheme, dict) else None
    return isinstance(weights, dict) and (weights.get("dtype"), weights.get("group_size")) == (
        "fp4",
        32,
    )


def _asks_for_mxfp4(config: Any) -> bool:
    """A hybrid with NVFP4 has MXFP4 experts only in its draft."""
    if has_class(config, "compressedtensorsconfig"):
        return any(map(is_mxfp4_scheme, getattr(config, "target_scheme_map", {}).values()))
    if has_class(config, "quarkconfig"):
        quark = getattr(config, "quant_config", {})
        by_layer = quark.get("layer_quant_config") or {}
        return any(map(_is_quark_mxfp4, (quark.get("global_quant_config"), *by_layer.values())))
    fp4_experts = getattr(config, "is_fp4_experts", None) is True
    return has_class(config, "mxfp4config") or (fp4_experts and not has_class(config, "nvfp4"))


def builds_mxfp4(*args: Any, **kwargs: Any) -> bool:
    """From the arguments of an expert layer's constructor."""
    return any(map(_asks_for_mxfp4, (*args, *kwargs.values())))


def holds_mxfp4(module: Any) -> bool:
    """For a module that is still being built, whose configuration comes before its method."""
    config = getattr(module, "quant_config", None)
    return _asks_for_mxfp4(config) or mxfp4_holder(module) is not None


def is_mxfp4_entry(dispatch_name: str = "", runner_name: str = "", *_: Any, **__: Any) -> bool:
    """From the arguments of a look-up in the fused-op pool."""
    return runner_name == POOL_ENTRY
