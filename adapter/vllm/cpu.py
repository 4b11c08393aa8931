"""Stand-ins, in torch, for the CPU operators that vLLM's CUDA wheel leaves out.

They let the real engine run where there is no GPU. Only a process that our own commands start
with `StandInWorker`, or that calls `install`, has them.
"""

from typing import Any

import torch
from vllm import _cpu_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.router import cpu_router
from vllm.v1.worker.cpu_worker import CPUWorker


def _write_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    *_: Any,
    **__: Any,
) -> None:
    """A cache is [blocks, heads, block size, head size]; a negative slot is padding."""
    (tokens,) = torch.where(slot_mapping >= 0)
    slots = slot_mapping[tokens]
    for states, cache in ((key, key_cache), (value, value_cache)):
        block_size = cache.shape[2]
        cache.transpose(1, 2)[slots // block_size, slots % block_size] = states[tokens]


def _attention(
    *,
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    output: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    scale: float,
    sliding_window: int,
    block_table: torch.Tensor,
    s_aux: torch.Tensor | None,
    **_: Any,
) -> None:
    """Causal attention over a paged cache. `s_aux` holds each head's sink logit."""
    heads, block_size = query.shape[1], key_cache.shape[2]
    for request, length in enumerate(seq_lens.tolist()):
        queries = slice(*query_start_loc[request : request + 2].tolist())
        blocks = block_table[request, : -(-length // block_size)]
        keys, values = (
            cache[blocks]
            .transpose(0, 1)
            .flatten(1, 2)[:, :length]
            .repeat_interleave(heads // cache.shape[1], 0)
            .float()
            for cache in (key_cache, value_cache)
        )
        logits = scale * query[queries].float().transpose(0, 1) @ keys.mT
        cached = length - logits.shape[1]
        visible = torch.ones(logits.shape[1:], dtype=torch.bool).tril(cached)
        if sliding_window > 0:
            visible = visible.triu(cached - sliding_window + 1)
        logits = logits.masked_fill(~visible, -torch.inf)
        total = logits.logsumexp(-1, keepdim=True)
        if s_aux is not None:
            total = total.logaddexp(s_aux.float().view(heads, 1, 1))
        output[queries] = ((logits - total).exp() @ values).transpose(0, 1)


def _deepseek_routing(
    router_logits: torch.Tensor,
    top_k: int,
    renormalize: bool,
    e_score_correction_bias: torch.Tensor,
    routed_scaling_factor: float,
    input_ids: torch.Tensor | None,
    hash_indices_table: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The bias steers which experts are chosen, and not their weights."""
    scores = torch.nn.functional.softplus(router_logits.float()).sqrt()
    if hash_indices_table is None:
        ids = (scores + e_score_correction_bias).topk(top_k).indices
    else:
        ids = hash_indices_table[input_ids].long()
    weights = scores.take_along_dim(ids, 1)
    if renormalize:
        weights = torch.nn.functional.normalize(weights, p=1)
    return weights * routed_scaling_factor, ids.int()


def _gather_rows(communicator: Any, inputs: Any, dim: int = 0, sizes: Any = None) -> Any:
    """Of one tensor or a list. Each rank fills in its own rows, and a sum does the rest."""
    if not isinstance(inputs, torch.Tensor):
        return [_gather_rows(communicator, each, dim, sizes) for each in inputs]
    sizes = sizes or [len(inputs)] * communicator.world_size
    whole = inputs.new_zeros(sum(sizes), *inputs.shape[1:])
    whole.split(sizes)[communicator.rank_in_group].copy_(inputs)
    torch.distributed.all_reduce(whole, group=communicator.device_group)
    return whole


def _scatter_sums(communicator: Any, rows: torch.Tensor, dim: int = 0, sizes: Any = None) -> Any:
    whole = rows.clone()
    torch.distributed.all_reduce(whole, group=communicator.device_group)
    return whole.split(sizes or len(rows) // communicator.world_size)[communicator.rank_in_group]


def _nothing(*_: Any, **__: Any) -> None:
    """For operators that only pin memory or schedule threads."""


def install() -> None:
    torch.ops._C.init_cpu_memory_env = _nothing  # type: ignore[attr-defined]
    _cpu_ops.cpu_attn_get_scheduler_metadata = _nothing
    _cpu_ops.cpu_attn_reshape_and_cache = _write_cache
    _cpu_ops.cpu_attention_with_kv_cache = _attention
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _gather_rows, _scatter_sums
    cpu_router._sqrtsoftplus_bias_topk = _deepseek_routing


class StandInWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        install()
        super().__init__(*args, **kwargs)
