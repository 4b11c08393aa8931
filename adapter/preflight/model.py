"""A model's expert layers, from its config.json alone. No code of the model's is run."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dsv41_moe.adapter.files import read_json
from dsv41_moe.adapter.planning.launch import Defaults, Format, Launch
from dsv41_moe.adapter.preflight.quantization import Stored, stored
from dsv41_moe.kernels.plans import GROUP
from dsv41_moe.kernels.refusal import Refusal

_REQUIRED = "a model's folder, its config.json, or its name on the Hugging Face hub"
_STOCK = "serve it on the engine's own kernels"
_SIZES = {
    "experts": ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"),
    "hidden": ("routed_expert_hidden_size", "hidden_size"),
    "intermediate": ("moe_intermediate_size", "intermediate_size"),
    "top_k": (
        "num_experts_per_tok",
        "num_experts_per_token",
        "experts_per_token",
        "moe_top_k",
        "moe_k",
    ),
}
"""The keys that can give each size. The first that is present counts."""
_ACTIVATIONS = (None, "silu", "situ", "swigluoai")
_LIMITS_BY_LAYER = ("swiglu_limits", "expert_swiglu_limit_list")
"""Step's and Ling's, which apply after the sigmoid."""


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

    def shards(self, launch: Launch, engine: Defaults) -> list["ExpertLayers"]:
        """The layer as a rank has it. There are two kinds if whole experts do not divide evenly."""
        ranks = launch.ranks
        if launch.expert_parallel:
            if self.experts % ranks and not engine.uneven_experts:
                raise Refusal(
                    f"{ranks} ranks get {self.experts / ranks:g} of {self.experts} experts each",
                    f"a whole number, in {engine.title}",
                    "choose another --tp",
                )
            counts = sorted({self.experts // ranks, -(-self.experts // ranks)}, reverse=True)
            return [replace(self, experts=count) for count in counts]
        if self.intermediate % (ranks if self.pads_shards else ranks * GROUP):
            raise Refusal(
                f"{ranks} ranks get {self.intermediate / ranks:g} of the {self.intermediate} "
                "intermediate columns each",
                "a whole number" if self.pads_shards else f"a multiple of {GROUP} on each rank",
                "choose another --tp",
            )
        return [replace(self, intermediate=-(-self.intermediate // (ranks * GROUP)) * GROUP)]


@dataclass(frozen=True)
class Model:
    format: Format
    target: ExpertLayers
    draft: ExpertLayers | None
    """DSpark's, if the checkpoint has one."""


def _locate(model: str) -> Path:
    path = os.path.expanduser(model)  # noqa: PTH111 (Path's raises for an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises for a name that is too long)
        return Path(path, "config.json")
    if os.path.lexists(path) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.json)", model):
        return Path(path)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # its errors have no common base
        reason = " ".join(str(error).split()).rstrip(".")
        raise Refusal(
            f"{model} is no path here, and the hub did not give its config.json: {reason:.300}",
            _REQUIRED,
            "check the name, the network, and HF_TOKEN for a gated model",
        ) from None


class _Config:
    """A multimodal model keeps its sizes under `text_config`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._values = read_json(path, dict[str, Any], _REQUIRED, "correct the path or the file")
        outer = {key: self._values.get(key) for key in ("model_type", "quantization_config")}
        self._values |= self.section("text_config") | {key: v for key, v in outer.items() if v}

    def _first(self, keys: tuple[str, ...]) -> tuple[str, Any]:
        present = ((key, self._values[key]) for key in keys if self._values.get(key) is not None)
        return next(present, (" or ".join(keys), None))

    def _refusal(self, key: str, value: object, required: str) -> Refusal:
        found = f"has no {key}" if value is None else f"gives {key} as {value!r:.60}"
        return Refusal(f"{self.path} {found}", required, "correct it, or fetch it again")

    def section(self, key: str) -> dict[str, Any]:
        if not isinstance(value := self._values.get(key) or {}, dict):
            raise self._refusal(key, value, "an object")
        return value

    def text(self, key: str) -> str:
        return str(self._values.get(key) or "")

    def activation(self) -> Any:
        limits = self._first(_LIMITS_BY_LAYER)[1]
        if isinstance(limits, list) and any(limits):
            return "SwiGLU with a limit after the sigmoid"
        return self._first(("mlp_hidden_act", "hidden_act", "hidden_activation"))[1] or None

    def size(self, *keys: str, default: int | None = None) -> int:
        key, value = self._first(keys)
        if default is not None and not value:
            return default
        if type(value) is not int or value < 1:
            raise self._refusal(key, value, "a whole number above 0")
        return value


def _format(model: str, config: _Config, online: bool) -> tuple[Format, bool]:
    """And whether the experts' activations are meant to be FP8."""
    quantization, model_type = config.section("quantization_config"), config.text("model_type")
    match stored(quantization, model_type, config.text("expert_dtype")):
        case Stored(kind, asks_for_fp8) if kind is not None:
            # The engines read Kimi K3's as plain mxfp4, which asks for nothing.
            return kind, asks_for_fp8 and not (model_type.startswith("kimi_k3") and kind != "quark")
        case Stored(roundable=True) if online:
            return "online", False
        case Stored(roundable=roundable):
            method = quantization.get("quant_method")
    found = "is not quantised" if method is None else f"is quantised with {method!r:.60}"
    raise Refusal(
        f"{model} {found}, and has no MXFP4 experts in a format that we take",
        "MXFP4 experts, or bf16, FP8 or NVFP4 ones that the engine rounds as it loads them",
        f"{'pass --quantization mxfp4, or ' if roundable else ''}choose another checkpoint. "
        "A server leaves experts that are not MXFP4 to the engine",
    )


def read_model(model: str, engine: Defaults, launch: Launch) -> Model:
    """A refusal if the plugin would not take the model's experts."""
    config = _Config(_locate(model))
    model_type = config.text("model_type")
    kind, fp8 = _format(model, config, launch.online)
    if kind not in engine.formats:
        raise Refusal(
            f"the format of {model} is {kind}, which {engine.title} does not serve on our kernels",
            f"one of {', '.join(engine.formats)}",
            "choose another checkpoint or --engine",
        )
    if reason := engine.unserved(model_type, kind, launch.expert_parallel and launch.ranks > 1):
        found, required, remedy = reason
        raise Refusal(f"{model}: {found}", required, remedy or _STOCK)
    if (activation := config.activation()) not in _ACTIVATIONS:
        raise Refusal(
            f"the activation of {model} is {activation!r:.60}",
            "SwiGLU, gpt-oss's kind of it, or SiTU",
            _STOCK,
        )
    sizes = {name: config.size(*keys) for name, keys in _SIZES.items()}
    gpt_oss = model_type == "gpt_oss"
    target = ExpertLayers(
        **sizes,
        trained_with_fp8=fp8 and kind in engine.fp8_formats,
        pads_shards=gpt_oss or kind == "online",
        biased=gpt_oss,
    )
    if not config.size("dspark_block_size", "dspark_n_routed_experts", default=0):
        return Model(kind, target, None)
    experts = config.size("dspark_n_routed_experts", default=target.experts)
    top_k = config.size("dspark_num_experts_per_tok", default=target.top_k)
    return Model(kind, target, replace(target, experts=experts, top_k=top_k))
