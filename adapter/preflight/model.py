"""A model's expert layers, from its config.json alone. No code of the model's is run."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dsv41_moe.adapter.files import read_json
from dsv41_moe.adapter.planning.launch import Defaults, Format, Launch
from dsv41_moe.kernels.plans import GROUP
from dsv41_moe.kernels.refusal import Refusal

_REQUIRED = "a model's folder, its config.json, or its name on the Hugging Face hub"
_TAKEN = "a DeepSeek V4, gpt-oss or plain mxfp4 checkpoint"
_SIZES = {
    "experts": ("n_routed_experts", "num_local_experts", "num_experts"),
    "hidden": ("routed_expert_hidden_size", "hidden_size"),
    "intermediate": ("moe_intermediate_size", "intermediate_size"),
    "top_k": ("num_experts_per_tok", "num_experts_per_token", "experts_per_token"),
}
"""The keys that can give each size. The first that is present counts."""


@dataclass(frozen=True)
class ExpertLayers:
    """Sizes are those of the whole layer, over all ranks."""

    experts: int
    hidden: int
    intermediate: int
    top_k: int
    trained_with_fp8: bool
    pads_shards: bool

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
        self._values |= self.section("text_config") | {"model_type": self.text("model_type")}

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

    def size(self, *keys: str, default: int | None = None) -> int:
        key, value = self._first(keys)
        if default is not None and not value:
            return default
        if type(value) is not int or value < 1:
            raise self._refusal(key, value, "a whole number above 0")
        return value


def _format(config: _Config) -> Format | None:
    quantization = config.section("quantization_config")
    method, model_type = quantization.get("quant_method"), config.text("model_type")
    if model_type.startswith("deepseek_v4") and method in ("fp8", "deepseek_v4_fp8"):
        dtype = config.text("expert_dtype") or quantization.get("expert_dtype", "fp4")
        nvfp4 = str(quantization.get("moe_quant_algo")).upper() == "NVFP4"
        return "deepseek" if dtype == "fp4" and not nvfp4 else None
    if method in ("mxfp4", "gpt_oss_mxfp4"):
        return "gpt-oss" if model_type == "gpt_oss" else "mxfp4"
    if method != "fp8":
        return None
    if quantization.get("routed_experts_quant_method") == "mxfp4":
        return "routed_experts_quant_method"
    stored_as = quantization.get("store_dtype", quantization.get("expert_dtype"))
    return "store_dtype" if stored_as == "mxfp4" else None


def read_model(model: str, engine: Defaults) -> Model:
    """A refusal if the plugin would not take the model's experts."""
    config = _Config(_locate(model))
    if (kind := _format(config)) is None:
        method = config.section("quantization_config").get("quant_method")
        found = "is not quantised" if method is None else f"is quantised with {method!r:.60}"
        raise Refusal(
            f"{model} {found}, and has no MXFP4 experts in a format that we take",
            _TAKEN,
            "choose one. A server leaves experts that are not MXFP4 to the engine, "
            "and refuses MXFP4 in any other format",
        )
    if kind not in engine.formats:
        raise Refusal(
            f"{model} marks its experts by {kind}, which {engine.title} does not serve",
            "a DeepSeek V4 or gpt-oss checkpoint",
            "choose one, or another --engine",
        )
    if (activation := config.text("hidden_act")) not in ("", "silu"):
        raise Refusal(
            f"the activation of {model} is {activation!r:.60}",
            "SwiGLU, or gpt-oss's own",
            "serve it on the engine's own kernels",
        )
    sizes = {name: config.size(*keys) for name, keys in _SIZES.items()}
    target = ExpertLayers(
        **sizes, trained_with_fp8=kind == "deepseek", pads_shards=kind == "gpt-oss"
    )
    if not config.size("dspark_block_size", "dspark_n_routed_experts", default=0):
        return Model(kind, target, None)
    experts = config.size("dspark_n_routed_experts", default=target.experts)
    top_k = config.size("dspark_num_experts_per_tok", default=target.top_k)
    return Model(kind, target, replace(target, experts=experts, top_k=top_k))
