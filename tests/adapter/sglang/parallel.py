"""One of two real ranks: data-parallel attention, load balancing, and DeepEP's dispatcher."""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.batch_overlap import operations
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import tensor_model_parallel_all_reduce
from sglang.srt.eplb import expert_location as location
from sglang.srt.eplb.expert_location_dispatch import (
    ExpertLocationDispatchInfo,
    topk_ids_logical_to_physical,
)
from sglang.srt.eplb.expert_location_updater import ExpertLocationUpdater
from sglang.srt.layers import deep_gemm_wrapper, dp_attention
from sglang.srt.layers.moe.token_dispatcher import deepep
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from torch import distributed

from tests.adapter.sglang import life, models, ranks
from tests.adapter.sglang.checkpoints import QWEN, SMALL_V4

COUNTS = 5, 12
"""Each rank's own rows."""
PLACES = [[7, 0, 0, 5, 2, 1, 3, 4, 6, 0, 7, 2], [6, 5, 4, 3, 3, 3, 2, 1, 0, 7, 7, 3]]
"""For each layer, the expert in each of the twelve slots once the load is balanced."""


def _gathered(layer, rank, mode):
    """The error of this rank's rows, between SGLang's gather and its scatter."""
    tensors, padded = SMALL_V4.tensors(), mode.is_max_len()
    counts = [max(COUNTS)] * 2 if padded else list(COUNTS)
    batch = SimpleNamespace(
        dp_padding_mode=mode, dp_local_start_pos=None, global_num_tokens_gpu=torch.tensor(counts)
    )
    dp_attention.set_dp_buffer_len(sum(counts), counts[rank], padded, counts)
    own, everyones = models.inputs(SMALL_V4, layer, COUNTS[rank], seed=rank), []
    for part, padding in zip(own, (torch.nan, 0, torch.nan), strict=True):
        local = part.new_full((counts[rank], part.shape[1]), padding)
        local[: len(part)] = part
        gathered = local.new_empty(sum(counts), part.shape[1])
        dp_attention.dp_gather_replicate(gathered, local, batch)
        everyones.append(gathered)
    total = tensor_model_parallel_all_reduce(models.call(layer, *everyones))
    got = total.new_empty(counts[rank], total.shape[1])
    dp_attention.dp_scatter(got, total, batch)
    return models.error(got[: COUNTS[rank]], SMALL_V4, tensors, *own)


def _data_parallel(folder, rank, **flags):
    with models.scheduler(folder, rank, tp_size=2, attn_dp_size=2, **flags):
        layer = models.blocks_of(models.load(folder)[0])[0].experts
        return [_gathered(layer, rank, mode) for mode in dp_attention.DpPaddingMode]


def _balanced(kind, folder, rank, layers):
    """Each layer's precision and its errors: at first, after a move, and after a reload."""
    kind.write(folder, *layers)
    flags = {"enable_eplb": True, "ep_num_redundant_experts": 4}
    with models.scheduler(folder, rank, tp_size=2, ep_size=2, **flags):
        config = ModelConfig(str(folder))
        first = location.compute_initial_expert_location_metadata(config, rank)
        location.set_global_expert_location_metadata(first, allow_overwrite=True)
        model, _ = models.load(folder)
        experts = [block.experts for block in models.blocks_of(model)]

        def errors():
            for index, (layer, tensors) in enumerate(zip(experts, layers, strict=True)):
                x, ids, weights = models.inputs(kind, layer)
                slots = topk_ids_logical_to_physical(
                    ids, ExpertLocationDispatchInfo.init_new(index)
                )
                total = tensor_model_parallel_all_reduce(models.call(layer, x, slots, weights))
                yield models.error(total, kind, tensors, x, ids, weights)

        rounds = [list(errors())]
        places = PLACES[: len(layers)]
        moved = location.ExpertLocationMetadata.init_by_mapping(config, places, rank)
        weights = model.routed_experts_weights_of_layer
        ExpertLocationUpdater().update(weights, moved, list(range(len(layers))), 1, rank)
        rounds.append(list(errors()))
        assert life.updater(model, config).update_weights_from_disk(str(folder), "auto")[0]
        rounds.append(list(errors()))
        location.set_global_expert_location_metadata(None, allow_overwrite=True)
    precisions = [layer.quant_method.claimed.report().precision for layer in experts]
    return list(zip(precisions, zip(*rounds, strict=True), strict=True))


class _Buffer:
    """DeepEP's normal mode over Gloo, since its own needs NVLink. Two ranks have 4 experts each."""

    capture = staticmethod(lambda: None)

    def get_dispatch_layout(self, *_, **__):
        return (None,) * 5

    def dispatch(self, x, topk_idx, topk_weights, **_):
        sent, rank = [None, None], distributed.get_rank()
        distributed.all_gather_object(sent, (x, topk_idx, topk_weights))
        x, ids, weights = map(torch.cat, zip(*sent, strict=True))
        here = ids // 4 == rank
        taken = here.any(1)
        handle = taken, [len(each[0]) for each in sent]
        received = x[taken], torch.where(here, ids % 4, -1)[taken], (weights * here)[taken]
        return *received, [], handle, mock.Mock()

    def combine(self, x, handle, **_):
        taken, counts = handle
        total = torch.zeros(len(taken), x.shape[1])
        total[taken] = x.float()
        distributed.all_reduce(total)
        return total.split(counts)[distributed.get_rank()].bfloat16(), None, mock.Mock()


def _in_two_batches(block, halves):
    """DeepSeek's own steps, in turns as SGLang's overlap has them."""

    def start(state, rows, routes, index, **_):
        state.update(
            {"hidden_states_mlp_input": rows, "topk_output": routes, "tbo_subbatch_index": index}
        )

    turn = operations.YieldOperation()
    steps = [
        *(start, block.op_dispatch_a, turn, block.op_dispatch_b, block.op_experts),
        *(block.op_combine_a, turn, block.op_combine_b),
        lambda state: state.hidden_states_after_combine,
    ]
    batch = mock.Mock(global_dp_buffer_len=0, tbo_padded_len=0, global_num_tokens_cpu=None)
    given = [
        {
            "rows": x,
            "routes": StandardTopKOutput(weights, ids, None),
            "index": index,
            "forward_batch": batch,
        }
        for index, (x, ids, weights) in enumerate(halves)
    ]
    with forward_context(ForwardContext(attn_backend=None)):
        return operations.execute_overlapped_operations(given, [steps, steps], [0, 1])


def _all_to_all(folder, rank):
    flags = {"moe_a2a_backend": "deepep", "deepep_mode": "normal", "enable_two_batch_overlap": True}
    with ExitStack() as stack:
        stack.enter_context(models.scheduler(folder, rank, tp_size=2, attn_dp_size=2, **flags))
        stack.enter_context(
            mock.patch.multiple(
                deepep, use_deepep=True, Buffer=_Buffer, DeepEPConfig=mock.Mock(), create=True
            )
        )
        stack.enter_context(
            mock.patch.object(deepep.DeepEPBuffer, "get_deepep_buffer", return_value=_Buffer())
        )
        stack.enter_context(mock.patch.object(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True))
        block = models.blocks_of(models.load(folder)[0])[0]
        layer, tensors = block.experts, SMALL_V4.tensors()
        halves = [models.inputs(SMALL_V4, layer, COUNTS[rank], seed) for seed in (rank, rank + 2)]
        alone = [models.call(layer, *half) for half in halves]
        overlapped = _in_two_batches(block, halves)
        # One rank is idle, and gets no row from the other.
        x, ids, weights = (part[: 3 * rank] for part in halves[0])
        few = x, torch.tensor([[4, 5, 7]]).expand_as(ids), weights
        got = models.call(layer, *few)
        return {
            "class": type(layer).__name__,
            "error": models.error(alone[0], SMALL_V4, tensors, *halves[0]),
            "overlapped": all(map(torch.equal, alone, overlapped)),
            "idle": models.error(got, SMALL_V4, tensors, *few) if rank else len(got),
        }


def _turned_down_by_one(folder, rank):
    """What a rank is told of weights that only the last cannot take, and what its calls meet."""
    with models.scheduler(folder, rank, tp_size=2, ep_size=2):
        model, config = models.load(folder)
        SMALL_V4.write(folder / "wide", SMALL_V4.tensors(1), _wide())
        taken, _ = life.updater(model, config).update_weights_from_disk(
            str(folder / "wide"), "auto"
        )
        return taken, [
            each.experts.quant_method.claimed.is_ready for each in models.blocks_of(model)
        ]


def _wide():
    tensors = SMALL_V4.tensors(2)
    tensors["w13_scale"][-1, -1, 1] -= 20
    return tensors


def run(folder, rank):
    def written(name):
        return SMALL_V4.write(folder / name / str(rank), *[SMALL_V4.tensors()] * 2)

    own = f"{rank}"
    return {
        "precision": ranks.run_wide(folder, rank),
        "tensor-parallel experts": _data_parallel(written("tp"), rank),
        "expert-parallel experts": _data_parallel(written("ep"), rank, ep_size=2),
        "deepseek": _balanced(SMALL_V4, folder / "v4" / own, rank, [SMALL_V4.tensors(), _wide()]),
        "compressed-tensors": _balanced(QWEN, folder / "qwen" / own, rank, [QWEN.tensors()]),
        "all-to-all": _all_to_all(written("deepep"), rank),
        "turned down": _turned_down_by_one(written("one"), rank),
    }
