"""From SGLang's runner down to a layer's kernels, in eager and in compiled code."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.moe_runner.base import DispatchMoeRunnerCore
from sglang.srt.layers.moe.moe_runner.runner import register_moe_runner_core
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.utils import RegisteredMoeRunnerBackend
from sglang.srt.runtime_context import get_parallel
from torch.compiler import is_compiling

from dsv41_moe.adapter.drift.inspection import PLUGIN_NAME
from dsv41_moe.adapter.layer import Layer, obstacles, refusal
from dsv41_moe.adapter.sglang.translate import name_of

_BY_ADDRESS: WeakValueDictionary[int, Layer] = WeakValueDictionary()
"""An operator takes only tensors, so it finds its layer by w13. A compiled graph names no layer."""


def enlist(claimed: Layer, w13: torch.Tensor) -> None:
    """Let compiled code reach a converted layer."""
    _BY_ADDRESS[w13.data_ptr()] = claimed


def _run(
    claimed: Layer,
    tokens: torch.Tensor,
    ids: torch.Tensor,
    shares: torch.Tensor,
    held: tuple[torch.Tensor, torch.Tensor],
) -> torch.Tensor:
    with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
        # Not in place: the shared expert reads the input again.
        out = torch.empty_like(tokens, memory_format=torch.contiguous_format)
    return claimed.run(tokens, ids, shares, out, held)


@torch.library.custom_op(f"{PLUGIN_NAME}::sglang_experts", mutates_args=())
def _operator(
    tokens: torch.Tensor,
    ids: torch.Tensor,
    shares: torch.Tensor,
    w13: torch.Tensor,
    w2: torch.Tensor,
) -> torch.Tensor:
    claimed = _BY_ADDRESS.get(w13.data_ptr())
    if claimed is None:
        raise refusal("in a compiled graph", obstacles.UNCONVERTED)
    return _run(claimed, tokens, ids, shares, (w13, w2))


@_operator.register_fake
def _shape_of_output(tokens: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tokens, memory_format=torch.contiguous_format)


def routed_sum(layer: Any, tokens: torch.Tensor, routes: Any, weights: Any) -> torch.Tensor:
    """`weights` must hold what this layer of ours packed."""
    claimed = getattr(getattr(layer, "quant_method", None), "claimed", None)
    if claimed is None:
        raise refusal("with no name" if layer is None else name_of(layer), obstacles.UNCONVERTED)
    held = weights.w13_weight, weights.w2_weight
    if is_compiling():  # the operator's dispatch would slow an eager call
        total: torch.Tensor = _operator(tokens, routes.topk_ids, routes.topk_weights, *held)
        return total
    return _run(claimed, tokens, routes.topk_ids, routes.topk_weights, held)


def run_experts(dispatched: Any, weights: Any, config: Any) -> Any:
    """The pool's MXFP4 entry, and our runner's."""
    return StandardCombineInput(
        routed_sum(config.layer, dispatched.hidden_states, dispatched.topk_output, weights)
    )


class Dsv41Core(DispatchMoeRunnerCore):
    """Under a backend of its own, SGLang routes in the standard way, and quantises nothing."""

    runner_backend = RegisteredMoeRunnerBackend(PLUGIN_NAME)

    def run_from_dispatch(self, dispatched: Any, weights: Any, config: Any, **_: Any) -> Any:
        return run_experts(dispatched, weights, config)


register_moe_runner_core(PLUGIN_NAME, Dsv41Core)
