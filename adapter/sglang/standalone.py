"""SGLang's real expert layer with no model around it: its own router, dispatcher and loader."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from sglang.srt import distributed
from sglang.srt import runtime_context as context
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput, TopK
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config

from dsv41_moe.adapter.drift.patch import patched
from dsv41_moe.adapter.engine import LayerShape, LoadedLayer, Rank, Routed, Weights
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.sglang import loaders, stock
from dsv41_moe.adapter.sglang.target import SGLANG


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


@contextmanager
def configured(number: int = 0, ranks: int = 1, ep_size: int = 1, **flags: Any) -> Iterator[None]:
    """Give this process a rank's settings, as a scheduler would have them under these flags."""
    ep_rank, tp_rank = divmod(number, ranks // ep_size)
    with (
        context.get_context().override_server_args(tp_size=ranks, ep_size=ep_size, **flags),
        context.get_parallel().override(tp_rank=number, moe_tp_rank=tp_rank, moe_ep_rank=ep_rank),
        torch.no_grad(),
    ):
        initialize_moe_config()
        yield


@contextmanager
def rank(place: Rank, max_tokens: int) -> Iterator[None]:
    """Make this process one of the tensor-parallel ranks."""
    folder, number, ranks, expert_parallel = place
    flags = {"chunked_prefill_size": max_tokens, "device": _device(), "moe_a2a_backend": "none"}
    with configured(number, ranks, ranks if expert_parallel else 1, **flags):
        address = (folder / "ranks").as_uri()
        distributed.init_distributed_environment(ranks, number, address, number, "gloo")
        distributed.initialize_model_parallel()
        yield
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


def family_arguments(family: str) -> dict[str, Any]:
    mxfp4 = Mxfp4Config(is_checkpoint_mxfp4_serialized=True)
    if family == "plain":
        return {"quant_config": mxfp4}
    if family == "gpt-oss":
        activation = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}
        return {"quant_config": mxfp4, "with_bias": True, **activation}
    block = [32, 32] if family == "deepseek" else [128, 128]
    fp8 = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=block)
    fp8.is_fp4_experts = fp8.is_dsv4_fp4_experts = True
    return {"quant_config": fp8, "swiglu_limit": 10.0}


def build(name: str, shape: LayerShape, **arguments: Any) -> Any:
    """A layer whose `shape` is the whole of it over all ranks."""
    common = {
        "layer_id": 0,
        "top_k": shape.top_k,
        "params_dtype": torch.bfloat16,
        "routed_scaling_factor": shape.routed_scale,
        "inplace": False,
        "prefix": name,
    }
    with torch.device(_device()):
        arguments = common | family_arguments(shape.family) | arguments
        return FusedMoE(shape.experts, shape.hidden, shape.intermediate, **arguments)


def router(layer: Any) -> Any:
    """A softmax router, which takes the routed scale if the layer leaves that to it."""
    scale = layer.moe_runner_config.routed_scaling_factor
    in_router = scale != 1 and layer.should_fuse_routed_scaling_factor_in_topk
    # Only the grouped router applies a scale, and one group makes it the plain one.
    grouping = {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1}
    topk = TopK(
        layer.top_k,
        layer_id=0,
        routed_scaling_factor=scale,
        apply_routed_scaling_factor_on_output=in_router,
        is_fp4_experts=getattr(layer.quant_config, "is_fp4_experts", False),
        **(grouping if in_router else {}),
    )
    topk.bind_runner_backend(layer.runner_backend)
    return topk


def _build_share(shape: LayerShape) -> Any:
    construct = partial(build, "layers.0.experts", shape)
    if shape.shares == 1:
        return construct()
    # SGLang's own override rejects a width that its process groups do not have.
    with mock.patch.object(type(context.get_parallel()), "moe_ep_size", shape.shares, create=True):
        return construct()


def loaded_layer(
    shape: LayerShape, weights: Weights, settings: Settings | None, backend: str = "auto"
) -> LoadedLayer:
    """A layer that is ready to call: ours under `settings`, or if None on SGLang's `backend`."""
    construct = partial(_build_share, shape)
    with patched(SGLANG, settings):
        layer, kernels = (construct(), "") if settings else stock.build(construct, shape, backend)
    # The weights of a share are already cut from the rest.
    with mock.patch.object(layer, "moe_ep_size", layer.moe_ep_size // shape.shares):
        loaders.load(layer, shape.own(), weights)
    method, topk = layer.quant_method, router(layer)
    method.process_weights_after_loading(layer)

    def bind(call: Routed) -> Callable[[], torch.Tensor]:
        routes = StandardTopKOutput(call.topk_weights, call.topk_ids, call.logits)
        if topk.topk_config.output_format.name != "STANDARD":
            routes = topk(call.tokens, call.logits)
        return partial(layer, call.tokens, routes)

    def whole(call: Routed) -> torch.Tensor:
        output = layer(call.tokens, topk(call.tokens, call.logits.float()))
        total: torch.Tensor = distributed.tensor_model_parallel_all_reduce(output)
        return total

    size = sum(part.nbytes for part in layer.parameters())
    ours = getattr(method, "claimed", None)
    return LoadedLayer(
        kernels or type(method).__name__, bind, whole, size, ours, partial(stock.tuning, layer)
    )
