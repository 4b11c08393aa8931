"""Our method for each format: the parameters and loaders are those of vLLM's own."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from vllm.model_executor.layers.quantization import mxfp4

from dsv41_moe.adapter.layer import Layer
from dsv41_moe.adapter.vllm.method import Dsv41Experts, Dsv41Method


class Dsv41Mxfp4Method(Dsv41Method, mxfp4.Mxfp4MoEMethod):
    """DeepSeek V4 and V4.1, and plain mxfp4 checkpoints."""


class Dsv41GptOssMethod(Dsv41Method, mxfp4.GptOssMxfp4MoEMethod):
    """gpt-oss."""


def no_backend_search() -> AbstractContextManager[Any]:
    """Answer for the search that the stock constructors run, which loads kernels and can raise."""

    def answer(*_: Any, **__: Any) -> tuple[Any, type]:
        return mxfp4.Mxfp4MoeBackend.NONE, Dsv41Experts

    return mock.patch.multiple(
        mxfp4, select_mxfp4_moe_backend=answer, select_deepseek_v4_mxfp4_moe_backend=answer
    )


def in_place_of(stock: Any, moe: Any, claimed: Layer) -> Dsv41Method:
    gpt_oss = isinstance(stock, mxfp4.GptOssMxfp4MoEMethod)
    return (Dsv41GptOssMethod if gpt_oss else Dsv41Mxfp4Method)(moe, claimed)
