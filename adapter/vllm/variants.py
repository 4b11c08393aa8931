"""Our method for each format: the parameters and loaders are those of vLLM's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any, ClassVar
from unittest import mock

from vllm.model_executor.layers.quantization import mxfp4
from vllm.model_executor.layers.quantization.online import loading
from vllm.model_executor.layers.quantization.online import mxfp4 as online
from vllm.model_executor.layers.quantization.quark import quark_moe
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.utils import replace_parameter

from dsv41_moe.adapter.layer import Layer
from dsv41_moe.adapter.vllm.formats import format_of
from dsv41_moe.adapter.vllm.method import Dsv41Experts, Dsv41Method
from dsv41_moe.kernels.moe.mxfp4 import NAN_SCALE

_CODES = ("w13_weight", "w2_weight")


class Dsv41Mxfp4Method(Dsv41Method, mxfp4.Mxfp4MoEMethod):
    """DeepSeek V4 and V4.1, Kimi K3, MiMo, and plain mxfp4 checkpoints."""


class Dsv41GptOssMethod(Dsv41Method, mxfp4.GptOssMxfp4MoEMethod):
    """gpt-oss."""


class Dsv41QuarkMethod(Dsv41Method, quark_moe.QuarkOCP_MX_MoEMethod):
    """Static scales for activations are loaded and never read: our kernels scale each row."""


class _Packed(mxfp4.Mxfp4MoEMethod):
    """vLLM 0.35 has no class that these formats share."""

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        for name in _CODES:
            layer.register_parameter(f"{name}_packed", getattr(layer, name))
            delattr(layer, name)


class Dsv41PackedMethod(Dsv41Method, _Packed):
    """compressed-tensors and INC."""

    names: ClassVar = {"codes": "weight_packed", "residuals": "weight_scale"}


class Dsv41RoundingLoaderMethod(Dsv41Mxfp4Method):
    """Online MXFP4 under VLLM_RELOAD_MODE=direct, where the loader rounds each tensor."""

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        for name in _CODES:
            loading.quantize_on_load(layer, name, online.mxfp4_quantize, f"{name}_scale")


class _Online(online.Mxfp4OnlineMoEMethod):
    def __init__(self, moe: Any, source: Any) -> None:
        """`source` is the checkpoint's own method, if it is quantised in another way."""
        super().__init__(moe=moe)
        self.set_requantization_source(source)


class Dsv41OnlineMethod(Dsv41Method, _Online):
    """vLLM rounds a layer to MXFP4 as soon as it has loaded it, and then we convert it."""

    def mark_unloaded(self, layer: Any) -> None:
        """There are no scales to mark until the weights have been rounded."""

    def process_weights_after_loading(self, layer: Any) -> None:
        _Online.process_weights_after_loading(self, layer)

    def _setup_kernel(
        self, layer: Any, w13: Any, w2: Any, w13_scale: Any, w2_scale: Any, *biases: Any
    ) -> None:
        progress = get_layerwise_info(layer)
        if progress.can_load() and progress.load_numel < progress.load_numel_total:
            for scales in (*w13_scale.chunk(2, 1), w2_scale):  # what was not loaded is zeros
                scales[scales.amax((1, 2)) == 0] = NAN_SCALE
        for name, codes, scales in zip(_CODES, (w13, w2), (w13_scale, w2_scale), strict=True):
            replace_parameter(layer, name, codes)
            replace_parameter(layer, f"{name}_scale", scales)
        self.release_requantization_source_weights(layer)
        super().process_weights_after_loading(layer)


class _Backend(Enum):
    """For the methods that take vLLM's NONE to mean emulation, or that nothing is to be done."""

    OURS = "dsv41-moe"


@contextmanager
def no_backend_search() -> Iterator[None]:
    """Answer for the search that the stock constructors run, which loads kernels and can raise."""

    def none(*_: Any, **__: Any) -> tuple[Any, type]:
        return mxfp4.Mxfp4MoeBackend.NONE, Dsv41Experts

    def ours(*_: Any, **__: Any) -> tuple[Any, type]:
        return _Backend.OURS, Dsv41Experts

    with (
        mock.patch.multiple(
            mxfp4, select_mxfp4_moe_backend=none, select_deepseek_v4_mxfp4_moe_backend=none
        ),
        mock.patch.multiple(quark_moe, select_mxfp4_moe_backend=ours),
        mock.patch.multiple(
            online, select_mxfp4_moe_backend=ours, _backend_activation_key=lambda _: mock.ANY
        ),
    ):
        yield


def in_place_of(stock: Any, moe: Any, claimed: Layer) -> Dsv41Method:
    match format_of(stock):
        case "gpt-oss":
            return Dsv41GptOssMethod(moe, claimed)
        case "compressed-tensors" | "inc":
            return Dsv41PackedMethod(moe, claimed)
        case "quark":
            keys = stock.weight_quant_key, stock.activation_quant_key
            return Dsv41QuarkMethod(moe, claimed, *keys)
        case "online":
            return Dsv41OnlineMethod(moe, claimed, stock.requantization_source)
    rounds = "create_weights" in vars(stock)  # vLLM wraps that of an ordinary method
    return (Dsv41RoundingLoaderMethod if rounds else Dsv41Mxfp4Method)(moe, claimed)
