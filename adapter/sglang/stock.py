"""SGLang's own expert layer, as it would be in a server with no flag, or with a backend named."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

from sglang.srt import runtime_context as context
from sglang.srt.arg_groups.model_overrides import deepseek_v4, gpt_oss
from sglang.srt.layers.moe.utils import MoeRunnerBackend

from dsv41_moe.adapter.engine import LayerShape


def default_backend(family: str) -> str:
    """What SGLang's rules for the family's models make of `auto` on this GPU."""
    record = context.get_server_args()
    if family == "gpt-oss":
        config = SimpleNamespace(quantization_config={"quant_method": "mxfp4"})
        chosen = gpt_oss._gpt_oss_overrides(record, config)
    else:
        model = SimpleNamespace(nvfp4_moe_meta=None, is_fp4_experts=True)
        with mock.patch.object(deepseek_v4, "model_config_of", return_value=model):
            config = SimpleNamespace(architectures=["DeepseekV4ForCausalLM"])
            chosen = deepseek_v4._deepseek_v4_overrides(record, config)
    return str(chosen.get("moe_runner_backend", "auto"))


def build(construct: Callable[[], Any], shape: LayerShape, backend: str) -> tuple[Any, str]:
    """The layer and its kernels' name. Where the default rejects a shape, operators name Marlin."""
    flags = context.get_flags().moe
    if backend != "auto":
        flags.runner_backend = MoeRunnerBackend(backend)
        layer = construct()
        return layer, layer.runner_backend.value
    default = default_backend(shape.family)
    flags.runner_backend = MoeRunnerBackend(default)
    try:
        layer = construct()
    except ValueError:
        flags.runner_backend = MoeRunnerBackend.MARLIN
        return construct(), f"marlin, since {default} rejects this shape"
    return layer, f"{layer.runner_backend.value}, the default"


def tuning(layer: Any) -> AbstractContextManager[object]:
    """A server lets FlashInfer race its tactics at start-up."""
    if not layer.runner_backend.is_flashinfer_mxfp4():
        return nullcontext()
    from flashinfer.autotuner import autotune

    racing: AbstractContextManager[object] = autotune(True)
    return racing
