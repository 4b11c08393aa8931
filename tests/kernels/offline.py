"""Compile a call's kernels with no GPU. This takes over Triton's driver for good."""

import re
import subprocess
import tempfile
from dataclasses import replace
from itertools import product
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver

from dsv41_moe.kernels.moe import Refusal, Workspace, checks, step, warmup
from dsv41_moe.kernels.moe.cache import wary_cache
from dsv41_moe.kernels.moe.call import Batch, PackedLayer
from dsv41_moe.kernels.moe.pipeline import gemm, launch
from dsv41_moe.kernels.plans import PLANS, Geometry, Gpu
from tests import oracle
from tests.kernels.helpers import convert

ROWS = 300


class AbsentGpu:
    launcher_cls = driver.CudaLauncher

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture  # Triton keeps a target and its kernels for each device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def _resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        sass = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "name": kernel.name,
        "spilled": sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", sass))),
        "registers": int(re.search(r"REG:(\d+)", sass)[1]),
        "shared": kernel.metadata.shared,
        "mma": set(re.findall(r"mma\.sync\S*\.f32\.(\w+)\.\w+\.f32", kernel.asm["ptx"])),
        "dependent": kernel.metadata.launch_pdl,
        "serialised": sass.count("gsb0, 0x0") >= sass.count("GMMA") > 0,
        "wgmma": set(re.findall(r"wgmma\.mma_async\S*\.f32\.(\w+)", kernel.asm["ptx"])),
    }


def _layer(geometry, bias=False, activation=oracle.DEEPSEEK):
    tensors = oracle.checkpoint(1, geometry.hidden, geometry.intermediate, bias=bias)
    layer = convert(tensors, geometry.top_k, activation, precision=geometry.precision).layer
    return replace(layer, geometry=geometry)


def _warm(layer, workspace, plans):
    """How many of the warm-up's calls have a key that is new."""
    trials = warmup.trials(layer, plans, ROWS, None, workspace.fault)
    return len(warmup.compile_trials(layer, trials, workspace.reserve(layer.geometry, ROWS)))


def _start(architecture=90):
    """A list that every kernel compiled from now on is added to."""
    triton.runtime.driver.set_active(AbsentGpu(architecture))
    gemm.gpu_of = step.gpu_of = lambda _: Gpu(divmod(architecture, 10), 132)
    compiled = []
    triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: compiled.append(fn.name)
    return compiled


def compile_all(geometry, bias, names=PLANS):
    """Warm a layer. The resources of each kernel that calls then launch, and any compiled late."""
    compiled, layer, workspace, kernels = _start(), _layer(geometry, bias), Workspace("cpu"), {}
    _warm(layer, workspace, plans := [PLANS[name] for name in names])
    compiled.clear()
    x, ids, weights = oracle.inputs(ROWS + 1, geometry.hidden, 64, geometry.top_k)
    buffers, counters = workspace.reserve(geometry, ROWS), torch.zeros(2, dtype=torch.int64)
    for plan, id_dtype, dtype in product(plans, checks.INDICES, checks.FLOATS):
        batch = Batch(x, ids.to(id_dtype), weights.to(dtype), None, x, workspace.fault, counters)
        for rows in (1, 2, 5, 8, 16, 17, 43, 64, 97, 256, ROWS):
            for each in launch.steps(layer, buffers, plan, rows):
                kernel = each.compile(batch.chunk(1, rows))
                if dtype == torch.float32:  # the weights that engines send
                    kernels[kernel.hash] = kernel
    return [_resources(kernel) for kernel in kernels.values()], compiled


def compile_mma(architecture, layers):
    """For each precision and plan, each launch's resources, and the shared bytes planned for it."""
    _start(architecture)
    found = []
    for precision, name in layers:
        geometry, workspace = Geometry(70, 1024, 512, 6, precision), Workspace("cpu")
        layer = replace(_layer(geometry, True, oracle.KIMI), family="mma")
        batch = next(warmup.trials(layer, [PLANS[name]], 1, None, workspace.fault)).batch
        for each in launch.steps(layer, workspace.reserve(geometry, 1), PLANS[name], ROWS):
            planned = dict(each.arguments[-1]) if each.kernel is gemm.grouped_gemm else {}
            found.append(_resources(each.compile(batch)) | {"planned": planned})
    return found


def second_layers(geometry):
    """After one layer is warm, the new keys and compiles of each further one, or its refusal."""
    compiled, workspace, plans = _start(), Workspace("cpu"), [PLANS["t8a"]]

    def warm(layer):
        compiled.clear()
        try:
            return _warm(layer, workspace, plans), set(compiled)
        except Refusal as refusal:
            return refusal

    first, biased = _layer(geometry), _layer(geometry, bias=True)
    outcomes = {"first": warm(first), "activation": warm(_layer(geometry, False, oracle.GPT_OSS))}
    with mock.patch.object(PackedLayer, "key", return_value=first.key(None)):
        outcomes["bias left out of the key"] = warm(biased)
    return outcomes | {"bias": warm(biased)}


def _plain(value):
    """What the C launcher makes of an argument."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.data_ptr() if torch.is_tensor(value) else value


def _mock_driver():
    """Triton's C functions, which would need a GPU."""
    _start()
    AbsentGpu.utils = utils = mock.Mock(build_signature_metadata=tuple)
    utils.get_device_properties.return_value = {"max_shared_mem": 1 << 20}
    utils.load_binary.side_effect = lambda name, *_: (name, f"{name}'s handle", 0, 0, 1024)
    return utils


def launches(geometry):
    """What Triton's C launcher is handed for one call: by our short way, and by Triton's own."""
    utils = _mock_driver()
    layer, workspace, plan = _layer(geometry), Workspace("cpu"), PLANS["t8a"]
    x, ids, weights = oracle.inputs(5, geometry.hidden, geometry.experts, geometry.top_k)
    expert_map, counters = torch.arange(9), torch.zeros(2, dtype=torch.int64)
    batch = Batch(x, ids, weights, expert_map, x.clone(), workspace.fault, counters, tag=7)
    buffers, launcher = workspace.reserve(geometry, 5), launch.Launcher(layer)
    with (
        mock.patch.object(driver, "annotate_arguments", repr),
        triton.knobs.runtime.scope(),
    ):
        triton.knobs.runtime.launch_enter_hook = triton.knobs.runtime.launch_exit_hook = None
        launcher.bind(batch.chunk(1, 2), buffers, plan)  # for other tensors and rows
        launcher(batch, buffers, plan)
        ours = [_plain(call.args) for call in utils.launch.call_args_list]
        utils.launch.reset_mock()
        for each in launch.steps(layer, buffers, plan, batch.rows):
            each.compile(batch)[each.programs(batch.rows), 1, 1](*each.values(batch))
    return ours, [_plain(call.args) for call in utils.launch.call_args_list]


def bind_instrumented(geometry):
    """Bind a call under Triton's concurrency sanitiser."""
    _mock_driver()
    layer, workspace, plan = _layer(geometry), Workspace("cpu"), PLANS["t8a"]
    x, ids, weights = oracle.inputs(1, geometry.hidden, geometry.experts, geometry.top_k)
    batch = Batch(x, ids, weights, None, x, workspace.fault, None)
    with mock.patch.object(driver, "annotate_arguments", repr), triton.knobs.compilation.scope():
        triton.knobs.compilation.instrumentation_mode = "consan"
        launch.Launcher(layer).bind(batch, workspace.reserve(geometry, 1), plan)


def through_a_cache(folder):
    """The sizes of a call's kernels as a fresh process would get them, and how many it built."""
    _start()
    triton.knobs.cache.dir = str(folder)
    layer, found, hits = _layer(Geometry(8, 64, 64, 2, "bf16")), [], []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)

    workspace, plans = Workspace("cpu"), [PLANS["t8a"]]
    trial = next(warmup.trials(layer, plans, 1, None, workspace.fault))
    with wary_cache():
        for each in launch.steps(layer, workspace.reserve(layer.geometry, 1), plans[0], 1):
            each.kernel.device_caches.clear()
            found.append(each.compile(trial.batch).asm["cubin"])
    return list(map(len, found)), hits.count(False)
