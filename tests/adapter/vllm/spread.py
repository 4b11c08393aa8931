"""vLLM's real layers on four ranks: data parallelism, all-to-all backends, and EPLB."""

import pickle
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed.eplb import eplb_communicator, eplb_state, rebalance_execute
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.plugins import load_general_plugins

from dsv41_moe.adapter.vllm import cpu, modes
from tests import oracle
from tests.adapter.vllm import engines, lives, transports
from tests.adapter.vllm.ranks import SHARED_GAIN, SharedExpert
from tests.adapter.vllm.small_model import GPT_OSS, PLAIN, Model, refusal_of

RANKS, MAX_TOKENS = 4, 12
STEPS = (12, 6, 2, 10)
"""The rows of each engine. Together they are more than one engine's limit."""


@contextmanager
def _arranged(config, count, **flags):
    parallel, ranks = config.parallel_config, RANKS // count
    engine = torch.distributed.get_rank() // ranks
    sizes = {"data_parallel_size": count, "tensor_parallel_size": ranks}
    with mock.patch.multiple(parallel, data_parallel_rank=engine, **sizes, **flags):
        distributed.initialize_model_parallel(ranks)
        steps = torch.tensor(STEPS[:count])
        with set_forward_context(None, config, STEPS[engine], steps):
            yield
        distributed.destroy_model_parallel()


def _step(config, model, checkpoint, split=False, shared=0):
    """This rank's error. Under sequence parallelism it has a `split` of its engine's rows."""
    engine, group = config.parallel_config.data_parallel_rank, distributed.get_tp_group()
    call = model.inputs(STEPS[engine], engine)
    if split:
        call = [each.chunk(group.world_size)[group.rank_in_group] for each in call]
    return oracle.error(model(*call), model.wanted(checkpoint, *call) + shared * call[0])


def _serve(config, shape=PLAIN, split=False, widen=0):
    ranks = 1 if split else config.parallel_config.tensor_parallel_size
    model = Model(shape, is_sequence_parallel=split, shared_experts=SharedExpert(ranks))
    checkpoint = model.tensors(0)
    checkpoint[0]["w13_scale"][-1, -1, 1] -= widen
    (claimed,) = model.start(checkpoint).claimed
    return {
        "error": _step(config, model, checkpoint, split, SHARED_GAIN),
        "precision": claimed.report().precision,
        "chunk": claimed.converted().plan.chunk,
        "share": (claimed.spec.experts, claimed.spec.intermediate, claimed.spec.limits.gather),
        "fault": model.fault(),
        "moved by": type(model.runners[0]._quant_method.moe_kernel.prepare_finalize).__name__,
    }


def _on_backend(config, backend, split):
    with (
        mock.patch.object(config.parallel_config, "all2all_backend", backend),
        transports.under(backend, PLAIN.experts, 2) if backend in modes.BACKENDS else nullcontext(),
    ):
        return _serve(config, split=split)


def _to_physical(topk_ids, logical_to_physical_map, logical_replica_count, **_):
    """On a CPU vLLM leaves the ids as they are. Here tokens take an expert's copies in turns."""
    turns = torch.arange(len(topk_ids))[:, None] % logical_replica_count[topk_ids]
    return logical_to_physical_map[topk_ids, turns].int()


def _balance(config):
    model = Model(enable_eplb=True, num_redundant_experts=4).start()
    (runner,), group = model.runners, distributed.get_ep_group()
    runner.eplb_state.should_record_tensor = torch.tensor(False)
    runner.eplb_state.num_unpadded_tokens_tensors = [None]
    old = torch.tensor([[*range(8), *range(4)]])
    new = torch.tensor([[7, 5, 7, 0, 6, 1, 2, 7, 4, 3, 5, 6]])

    def error(placement):
        maps = eplb_state.compute_logical_maps(placement, PLAIN.experts)
        runner.set_eplb_state(0, torch.zeros_like(placement), *maps)
        with mock.patch.object(base_router, "eplb_map_to_physical_and_record", _to_physical):
            return _step(config, model, model.tensors(0))

    found = {"before": error(old), "unmoved": error(new)}
    weights = [list(runner.get_expert_weights())]
    buffers = [torch.empty_like(each) for each in weights[0]]
    sender = eplb_communicator.create_eplb_communicator(group, "torch_nccl", weights, buffers)
    rebalance_execute.rearrange_expert_weights_inplace(
        old, new, weights, buffers, group.cpu_group, sender
    )
    held = runner.expert_map.data_ptr()
    runner.update_expert_map()
    return found | {
        "reload": refusal_of(lives.reload, model, model.tensors(1)),
        "sleep": refusal_of(lives.discardable, model),
        "after": error(new),
        "map kept": runner.expert_map.data_ptr() == held,
    }


def _rank(index, folder):
    config, found = VllmConfig(), {}
    config.scheduler_config.max_num_batched_tokens = MAX_TOKENS
    with set_current_vllm_config(config), torch.inference_mode():
        address = (folder / "ranks").as_uri()
        distributed.init_distributed_environment(RANKS, index, address, index, backend="gloo")
        with _arranged(config, 4):
            found["dp4"] = _serve(config)
            found["dp4 gpt-oss"] = _serve(config, GPT_OSS)
        with _arranged(config, 2):
            found["dp2 tp2"] = _serve(config)
            found["dp2 tp2 wide"] = _serve(config, widen=20)
        with _arranged(config, 4, enable_expert_parallel=True):
            found["dp4 ep"] = _serve(config)
            found["dp4 ep wide"] = _serve(config, widen=20)
            with mock.patch.object(config.parallel_config, "enable_eplb", True):
                found["eplb"] = _balance(config)
        with _arranged(config, 2, enable_expert_parallel=True):
            found["dp2 tp2 ep"] = _serve(config)
            found["dp2 tp2 ep sp"] = _serve(config, split=True)
            for backend in modes.BACKENDS[1:]:
                found[backend] = _on_backend(config, backend, split=True)
            for backend in ("deepep_low_latency", "nixl_ep", "moonep"):
                found[backend] = refusal_of(_on_backend, config, backend, True)
            with mock.patch.object(config.kernel_config, "deepep_v2_do_expand", True, create=True):
                found["expanded"] = refusal_of(_on_backend, config, "deepep_v2", True)
        for name, shape, flags in (
            ("tp4", GPT_OSS, {}),
            ("ep4", PLAIN, {"enable_expert_parallel": True}),
        ):
            with _arranged(config, 1, **flags):
                found[name] = {mode: lives.a_b_a(shape, mode) for mode in lives.MODES}
    (folder / str(index)).write_bytes(pickle.dumps(found))


def run_all(folder):
    """The ranks are forked, which spares each of them the import of vLLM."""
    load_general_plugins()
    cpu.install()
    torch.multiprocessing.start_processes(_rank, (folder,), RANKS, start_method="fork")
    found = [pickle.loads((folder / str(index)).read_bytes()) for index in range(RANKS)]
    alone = lives.on_the_cpu(folder / "alone")
    return {"ranks": found, "alone": alone, "whole": engines.side_by_side(folder / "whole")}
