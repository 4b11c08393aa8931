"""A model's expert layers, from its config alone, and whether the plugin would take them."""

import reprlib
from dataclasses import dataclass

import msgspec

from dsv41_moe.adapter.planning.launch import Defaults, Format, Launch
from dsv41_moe.adapter.preflight.config import Config
from dsv41_moe.adapter.preflight.quantization import stored
from dsv41_moe.kernels.refusal import Refusal

MAX_LAYERS = 4096

_STOCK = "serve it on the engine's own kernels"
# The keys that can give each size. The first that is present counts.
_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_HIDDEN = ("routed_expert_hidden_size", "hidden_size")
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "moe_top_k", "moe_k")
_DENSE_TOO = ("deepseek", "glm", "kimi", "mimo", "qwen")
"""Families whose `intermediate_size` is that of dense layers, and never the experts'."""
_ACTIVATIONS = ("", "silu", "situ", "swigluoai")
_LIMITS_BY_LAYER = ("swiglu_limits", "expert_swiglu_limit_list")
"""Step's and Ling's, which apply after the sigmoid."""
_CONSTANTS = (
    "swiglu_limit",
    "swiglu_alpha",
    "activation_situ_beta",
    "activation_situ_linear_beta",
)


@dataclass(frozen=True)
class ExpertLayers:
    """Sizes are those of the whole layer, over all ranks."""

    experts: int
    hidden: int
    intermediate: int
    top_k: int
    trained_with_fp8: bool
    pads_shards: bool
    biased: bool


@dataclass(frozen=True)
class Model:
    format: Format
    target: ExpertLayers
    draft: ExpertLayers | None
    """DSpark's, if the checkpoint has one."""
    heads: int
    """Of attention, or 0 if the config does not say."""


def _format(model: str, config: Config, online: bool) -> tuple[Format, bool]:
    """And whether the experts' activations are meant to be FP8."""
    quantization = config.section("quantization_config", "compression_config")
    model_type, expert_dtype = config.text("model_type"), config.text("expert_dtype", default="")
    try:
        experts = stored(quantization, model_type, expert_dtype)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        found = f"{config.path} has a malformed quantization_config: {error}"
        raise Refusal(found, "what its quantiser wrote", "fetch it again") from None
    if kind := experts.format:
        # The engines read Kimi K3's as plain mxfp4, which asks for nothing.
        plain = model_type.startswith("kimi_k3") and kind != "quark"
        return kind, experts.asks_for_fp8 and not plain
    if experts.roundable and online:
        return "online", False
    said = {"quant_method": quantization.get("quant_method"), **experts.grounds}
    values = ", ".join(f"{key} {reprlib.repr(value)}" for key, value in said.items())
    found = f"is quantised with {values}" if quantization else "is not quantised"
    raise Refusal(
        f"{model} {found}, and has no MXFP4 experts in a format that we take",
        "MXFP4 experts, or bf16, FP8 or NVFP4 ones that the engine rounds as it loads them",
        f"{'pass --quantization mxfp4, or ' if experts.roundable else ''}choose another "
        "checkpoint. A server leaves experts that are not MXFP4 to the engine",
    )


def _require_activation(model: str, config: Config) -> None:
    required = "SwiGLU (silu), gpt-oss's kind of it (swigluoai), or SiTU (situ)"
    key, limits = config.first(*_LIMITS_BY_LAYER)
    if isinstance(limits, list) and any(limits):
        found = f"the {key} of {model} gives its SwiGLU a limit after the sigmoid"
        raise Refusal(found, required, _STOCK)
    key, name = config.first("mlp_hidden_act", "hidden_act", "hidden_activation")
    if (name or "") not in _ACTIVATIONS:
        raise Refusal(f"the {key} of {model} is {reprlib.repr(name)}", required, _STOCK)
    for key in _CONSTANTS:
        config.require_number(key)


def read_model(model: str, config: Config, engine: Defaults, launch: Launch) -> Model:
    """A refusal if the plugin would not take the model's experts."""
    model_type = config.text("model_type")
    if not (experts := config.size(*_EXPERTS, default=0)):
        raise Refusal(
            f"{model} has no routed experts: its config counts none in {', '.join(_EXPERTS)}",
            "a mixture of experts",
            "name another model, or restore the key. A server leaves a dense model to the engine",
        )
    kind, fp8 = _format(model, config, launch.online)
    if kind not in engine.formats:
        raise Refusal(
            f"the format of {model} is {kind}, which {engine.title} does not serve on our kernels",
            f"one of {', '.join(engine.formats)}",
            "choose another checkpoint or --engine",
        )
    if reason := engine.unserved(model_type, kind, engine.deals_experts(launch)):
        found, required, remedy = reason
        raise Refusal(f"{model}: {found}", required, remedy or _STOCK)
    _require_activation(model, config)
    config.size("num_hidden_layers", default=1, most=MAX_LAYERS)
    shared_keys = () if model_type.startswith(_DENSE_TOO) else ("intermediate_size",)
    widths = config.size(*_HIDDEN), config.size("moe_intermediate_size", *shared_keys)
    gpt_oss = model_type == "gpt_oss"

    def layers(count: int, *top_k_keys: str) -> ExpertLayers:
        return ExpertLayers(
            count,
            *widths,
            top_k=config.size(*top_k_keys, most=count),
            trained_with_fp8=fp8 and kind in engine.fp8_formats,
            pads_shards=gpt_oss or kind == "online",
            biased=gpt_oss,
        )

    target, draft = layers(experts, *_TOP_K), None
    if config.size("dspark_block_size", "dspark_n_routed_experts", default=0):
        count = config.size("dspark_n_routed_experts", default=experts)
        own_top_k = config.size("dspark_num_experts_per_tok", default=0)
        draft = layers(count, *(("dspark_num_experts_per_tok",) if own_top_k else _TOP_K))
    return Model(kind, target, draft, config.size("num_attention_heads", default=0))
