"""Stand-ins that let SGLang's CUDA wheel serve where there is no GPU.

Only a process that our own commands start, or that calls `install`, has them.
"""

import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


def _widen_dots() -> None:
    """Triton's interpreter keeps bf16 as uint16, and would multiply the bit patterns."""
    dot = interpreter.InterpreterBuilder.create_dot

    def wide(operand: Any) -> Any:
        if operand.dtype.scalar != tl.bfloat16:
            return operand
        values = (operand.data.astype(np.uint32) << 16).view(np.float32)
        return interpreter.TensorHandle(values, tl.float32)

    def create_dot(builder: Any, left: Any, right: Any, *rest: Any, **options: Any) -> Any:
        return dot(builder, wide(left), wide(right), *rest, **options)

    interpreter.InterpreterBuilder.create_dot = create_dot


def _decode_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    output: torch.Tensor,
    starts: torch.Tensor,
    slots: torch.Tensor,
    *rest: Any,
    logit_cap: float = 0,
    sinks: torch.Tensor | None = None,
    **_: Any,
) -> None:
    """The interpreter would take most of a step. A cache is [slots, heads, head size]."""
    scale, heads = rest[4], query.shape[1]
    for request, (start, end) in enumerate(pairwise(starts[: len(query) + 1].tolist())):
        keys, values = (
            cache[slots[start:end]].repeat_interleave(heads // cache.shape[1], 1).float()
            for cache in (key_cache, value_cache)
        )
        logits = scale * torch.einsum("hd,thd->th", query[request].float(), keys)
        if logit_cap:
            logits = logit_cap * (logits / logit_cap).tanh()
        shares = (logits if sinks is None else torch.cat([logits, sinks[None]])).softmax(0)
        output[request] = torch.einsum("th,thd->hd", shares[: len(keys)], values)


def _scatter_sums(
    group: Any, rows: torch.Tensor, output: torch.Tensor | None = None, sizes: Any = None
) -> torch.Tensor:
    """SGLang's own needs NCCL."""
    whole = rows.clone()
    torch.distributed.all_reduce(whole, group=group.cpu_group)
    own: torch.Tensor = whole.split(sizes or len(rows) // group.world_size)[group.rank_in_group]
    return own if output is None else output.copy_(own)


def _unwrap_collectives() -> None:
    """Those of data-parallel attention are operators that SGLang registers only for a GPU."""
    from sglang.srt.distributed import parallel_state

    def through(method: str) -> Callable[..., None]:
        def call(*tensors: torch.Tensor, group_name: str) -> None:
            getattr(parallel_state._groups[group_name](), method)(*tensors)

        return call

    parallel_state.GroupCoordinator.reduce_scatterv = _scatter_sums
    parallel_state.inplace_all_reduce = through("_all_reduce_in_place")
    for name in ("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"):
        setattr(parallel_state, f"reg_{name}", through(f"_{name}"))


def install() -> None:
    from sglang.kernels.ops.attention import decode_attention
    from sglang.srt.layers import quantization
    from sglang.srt.model_executor import model_runner
    from sglang.srt.utils import numa_utils

    quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.mxfp4.Mxfp4Config
    # Off CUDA, a rotary embedding imports an operator from here, which the torch path never calls.
    sys.modules["vllm._custom_ops"] = mock.NonCallableMock(spec=["rotary_embedding"])
    numa_utils.init_threads_binding = mock.Mock(return_value="all")  # it wants a node for each rank
    # Ranks get the shards that GPUs would, and not ones padded for a CPU's matrix units.
    model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *_: config
    decode_attention.decode_attention_fwd = _decode_attention
    _widen_dots()
    _unwrap_collectives()
