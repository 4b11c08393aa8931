"""What vLLM does to loaded layers: reloads, sleep, compiling, micro-batches and more engines."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.distributed.weight_transfer.inproc_engine import InprocWeightTransferEngine
from vllm.model_executor.model_loader.reload import finish_reload, inplace, plan, start_reload
from vllm.plugins import load_general_plugins
from vllm.v1.worker import ubatching
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import WorkerWrapperBase
from vllm.v1.worker.workspace import init_workspace_manager

from dsv41_moe.adapter.engine import Rank
from dsv41_moe.adapter.status import ranks
from dsv41_moe.adapter.vllm import standalone
from dsv41_moe.adapter.vllm.target import WATCHED
from dsv41_moe.kernels.moe import Experts
from tests import oracle
from tests.adapter.vllm.small_model import (
    DEVICE,
    GPT_OSS,
    LARGE,
    MODEL_CONFIG,
    PLAIN,
    Model,
    refusal_of,
)

ROWS, MODES = 12, ("direct", "layerwise")


def _blank(cls, **attributes):
    instance = object.__new__(cls)
    vars(instance).update(attributes)
    return instance


def _wrapper(worker):
    fields = {"global_rank": 0, "_worker_extension_cls": None, WATCHED: True}
    return _blank(WorkerWrapperBase, worker=worker, vllm_config=get_current_vllm_config(), **fields)


def new_engine():
    _wrapper(mock.Mock()).init_device()


def reload(model, checkpoint, keep=bool, as_checkpoint=True):
    named = [each for each in model.named(checkpoint) if keep(each[0])]
    config = get_current_vllm_config()
    with mock.patch.object(config, "model_config", MODEL_CONFIG):
        inplace.reload_weights(config, model, named, None, as_checkpoint)


def _transfer(model, checkpoint):
    fields = {"model": model, "model_config": MODEL_CONFIG, "device": torch.device(DEVICE)}
    engine = _blank(InprocWeightTransferEngine, **fields)
    engine.start_weight_update()
    named = list(model.named(checkpoint))
    for half in (named[::2], named[1::2]):
        engine.receive_weights(SimpleNamespace(weights=half))
    engine.finish_weight_update()


def _by_plan(model, checkpoint):
    """As the NCCL engine does: the places that its first update wrote serve all the others."""
    named = list(model.named(checkpoint))
    start_reload(model)
    if not hasattr(model, "plan"):
        declared = [ParamMeta(name, each.dtype, tuple(each.shape)) for name, each in named]
        model.plan = plan.plan_loads(model, declared)
        assert all(model.plan.get_dest(name) for name, _ in named)
    plan.load_planned(model, model.plan, named)
    finish_reload(model, MODEL_CONFIG, torch.device(DEVICE))


def _addresses(model):
    return {name: each.data_ptr() for name, each in model.named_parameters()}


def _eager(model, call):
    return partial(model, *call)


def a_b_a(shape, mode, update=reload, runs=_eager):
    new_engine()
    model = Model(shape, 2).start(mode=mode)
    call, addresses = model.inputs(ROWS), _addresses(model)
    run = runs(model, call)
    first = run().clone()
    update(model, model.tensors(1))
    error = oracle.error(run(), model.wanted(model.tensors(1), *call))
    update(model, model.tensors(0))
    return {
        "error": error,
        "precision": model.claimed[0].report().precision,
        "same bits": torch.equal(run(), first),
        "same addresses": _addresses(model) == addresses,
        "fault": model.fault(),
    }


def _widened(model):
    checkpoint = model.tensors(1)
    checkpoint[0]["w13_scale"][0, 0, 1] -= 20
    reload(model, checkpoint)


def _lacking(name):
    return lambda model: reload(model, model.tensors(1), lambda each: each != name)


_MISHAPS = {
    "wide": _widened,
    "no scales": _lacking("1/3.up_proj.weight_scale"),
    "no codes": _lacking("0/3.down_proj.weight"),
    "no bias": _lacking("0/3.gate_proj.bias"),
    "no layer": lambda model: reload(model, model.tensors(0), lambda name: name[0] == "0"),
    "unfinished": start_reload,
    "kernel format": lambda model: reload(model, model.tensors(1), as_checkpoint=False),
    "no update": lambda model: model.load_weights(model.named(model.tensors(1))),
}


def _mishap(mode, act):
    """The refusal, whether a call then gives the old bits or why not, and after a good update."""
    model = Model(count=2).start(mode=mode)
    call = model.inputs(ROWS)
    first = model(*call)
    refused = refusal_of(act, model)
    then = refusal_of(model, *call) or torch.equal(model(*call), first)
    reload(model, model.tensors(0))
    return refused, then, torch.equal(model(*call), first)


def discardable(model, preserved=()):
    """What vLLM's worker would drop at level 2, once it has started to serve."""
    config = SimpleNamespace(sleep_preserve_parameter_names=preserved)
    worker = _blank(Worker, model_config=config, get_draft_model=lambda: None)
    worker.initialize_from_config = id
    _wrapper(worker).initialize_from_config([None])
    return worker._discardable_parameters(model)


def _sleep(mode, preserved=()):
    model = Model(count=2).start(mode=mode)
    call = model.inputs(ROWS)
    first, dropped = model(*call), discardable(model, preserved)
    for parameter in model.parameters():
        if parameter.untyped_storage().data_ptr() in dropped:
            parameter.data.view(torch.uint8).fill_(0xA5)
    woken = refusal_of(model, *call) or torch.equal(model(*call), first)
    reload(model, model.tensors(0))
    return woken, torch.equal(model(*call), first)


def _compiled():
    """With the operator that vLLM calls on a GPU, and on a CPU goes around."""
    model, graphs = Model(count=2).start(), []
    for runner in model.runners:
        runner._forward_entry = torch.ops.vllm.moe_forward

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled, errors = torch.compile(model, backend=backend, fullgraph=True), []
    for seed in range(2):
        reload(model, model.tensors(seed))
        call = model.inputs(ROWS, seed)
        errors.append(oracle.error(compiled(*call), model.wanted(model.tensors(seed), *call)))
    return max(errors), [sum("moe_forward" in target for target in graph) for graph in graphs]


def _overlapping(count):
    with mock.patch.object(get_current_vllm_config().parallel_config, "enable_dbo", True):
        return Model(count=count).start()


def _micro_batch(index):
    return mock.patch.dict(ubatching._THREAD_ID_TO_CONTEXT, {threading.get_ident(): index})


@contextmanager
def _scratches():
    """The address and size of the scratch of each call that is made inside."""
    used, stock = [], Experts.__call__

    def call(*args, **kwargs):
        output = stock(*args, **kwargs)
        used.append((args[-1].scratch.data_ptr(), args[-1].scratch.nbytes))
        return output

    with mock.patch.object(Experts, "__call__", call):
        yield used


def _micro_batches():
    new_engine()
    model, used, errors = _overlapping(2), [], []
    lanes = model.claimed[0].converted().lanes
    reserved = [(lane.scratch.data_ptr(), lane.scratch.nbytes) for lane in lanes]
    for index in range(2):
        call = model.inputs(ROWS, index)
        with _micro_batch(index), _scratches() as scratches:
            errors.append(oracle.error(model(*call), model.wanted(model.tensors(0), *call)))
        used.append(scratches)
    reported = ranks.gather()[0].models[0].scratch_bytes
    return {"reserved": reserved, "used": used, "reported": reported, "error": max(errors)}


def _two_engines():
    models, found = [], []
    for shape, limit in ((PLAIN, 5), (GPT_OSS, 40)):
        new_engine()
        scheduler = get_current_vllm_config().scheduler_config
        with mock.patch.object(scheduler, "max_num_batched_tokens", limit):
            models.append(Model(shape, 2).start())
        (report,) = ranks.gather()
        found.append({"report": report, "names": [each.spec.name for each in models[-1].claimed]})
    reload(models[0], models[0].tensors(0))
    for steps, (model, entry) in enumerate(zip(models, found, strict=True), 1):
        call = model.inputs(ROWS)
        with _scratches() as used:
            outputs = [model(*call) for _ in range(steps)]
        entry["error"] = oracle.error(outputs[0], model.wanted(model.tensors(0), *call))
        entry["scratch"] = set(used)
    for model, entry in zip(models, found, strict=True):
        entry["calls"] = [model.claimed[0]._runtime.ledger.counts(tag)[0] for tag in range(3)]
    return found, ranks.gather() == [found[1]["report"]]


def on_the_cpu(folder):
    folder.mkdir()
    with standalone.rank(Rank(folder), ROWS):
        found = {
            "by plan": a_b_a(PLAIN, "direct", _by_plan),
            "preserved": _sleep("layerwise", ("*_weight*", "*_bias")),
            "compiled": _compiled(),
        }
        for mode in MODES:
            found["reload_weights", mode] = a_b_a(PLAIN, mode)
            found["gpt-oss", mode] = a_b_a(GPT_OSS, mode)
            found["transfer", mode] = a_b_a(PLAIN, mode, _transfer)
            found["sleep", mode] = _sleep(mode)
            found |= {(name, mode): _mishap(mode, act) for name, act in _MISHAPS.items()}
        return found | {"micro-batches": _micro_batches(), "engines": _two_engines()}


def _routed(model, x, logits):
    """Our layers alone, on routes that are worked out once."""
    chosen, ids = logits.topk(model.shape.top_k)
    weights, layers = chosen.softmax(1), [runner.routed_experts for runner in model.runners]
    return lambda: torch.stack([layer.forward_modular(x, weights, ids) for layer in layers])


def _graphed(model, call):
    run, graph = _routed(model, *call), torch.cuda.CUDAGraph()
    run()
    with torch.cuda.graph(graph):
        output = run()

    def replay():
        graph.replay()
        torch.cuda.synchronize()
        return output.clone()

    replay.inputs = run  # a graph does not keep them alive
    return replay


def _replay_after_a_refusal():
    new_engine()
    model = Model().start(mode="direct")
    replay = _graphed(model, model.inputs(ROWS))
    refused, before = refusal_of(_widened, model), model.fault()
    replay()
    return refused, before, model.fault()


def _sleep_for_real():
    """Large enough that weights have allocations of their own, which level 2 then drops."""
    from vllm.device_allocator.cumem import CuMemAllocator

    new_engine()
    allocator = CuMemAllocator.get_instance()
    with allocator.use_memory_pool("weights"):
        model = Model(LARGE).start()
    call = model.inputs(ROWS)
    replay = _graphed(model, call)
    first = replay()
    found = {"error": oracle.error(first, model.wanted(model.tensors(0), *call))}
    allocator.sleep(("weights",))
    allocator.wake_up()
    found["level 1"] = torch.equal(replay(), first)
    allocator.sleep(("weights",), discardable(model))
    found["dropped"] = any(
        each.cpu_backup_tensor is None for each in allocator.pointer_to_data.values()
    )
    allocator.wake_up()
    found["closed"] = refusal_of(model.claimed[0].converted)
    reload(model, model.tensors(0))
    found["level 2"] = torch.equal(replay(), first)
    return found | {"fault": model.fault()}


def _at_once(models):
    """A thread and a stream for each. Both wait until their calls are queued, and then run."""
    calls = [model.inputs(ROWS - index, index) for index, model in enumerate(models)]
    runs = [_routed(model, *call) for model, call in zip(models, calls, strict=True)]
    streams, gate = [torch.cuda.Stream() for _ in models], torch.cuda.Event()

    def run(index, times=20):
        ubatching._THREAD_ID_TO_CONTEXT[threading.get_ident()] = index
        with torch.inference_mode(), torch.cuda.stream(streams[index]):
            return [runs[index]() for _ in range(times)]

    with mock.patch.dict(ubatching._THREAD_ID_TO_CONTEXT), ThreadPoolExecutor(2) as threads:
        alone = []
        for index in range(2):
            torch.cuda.synchronize()
            alone += run(index, 1)
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        gate.record()
        for stream in streams:
            stream.wait_event(gate)
        together = list(threads.map(run, range(2)))
    torch.cuda.synchronize()
    wanted = [m.wanted(m.tensors(0), *call) for m, call in zip(models, calls, strict=True)]
    return {
        "error": max(map(oracle.error, alone, wanted)),
        "same bits": all(torch.equal(got, alone[at]) for at in range(2) for got in together[at]),
        "fault": any(model.fault() for model in models),
    }


def _two_streams():
    init_workspace_manager(torch.device("cuda", 0), 2)
    models = []
    for build in (partial(_overlapping, 2), *[lambda: Model(count=2).start()] * 2):
        new_engine()
        models.append(build())
    return {"micro-batches": _at_once(models[:1] * 2), "engines": _at_once(models[1:])}


def on_a_gpu(folder, case):
    load_general_plugins()
    with standalone.rank(Rank(folder), ROWS):
        if case == "graphs":
            found = {mode: a_b_a(PLAIN, mode, runs=_graphed) for mode in MODES}
            return found | {"refused": _replay_after_a_refusal()}
        return {"sleep": _sleep_for_real, "streams": _two_streams}[case]()
