"""Compile a call's kernels for sm_90 with no GPU. This takes over Triton's driver for good."""

import re
import subprocess
import tempfile
from dataclasses import replace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from dsv41_moe.kernels.moe import Workspace
from dsv41_moe.kernels.moe.call import Batch
from dsv41_moe.kernels.moe.hopper import launch
from dsv41_moe.kernels.plans import all_plans
from tests import oracle
from tests.kernels.helpers import convert


class AbsentHopper:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def _resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "name": kernel.name,
        "spilled": sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage))),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "wgmma": set(re.findall(r"wgmma\.mma_async\S*\.f32\.(\w+)", kernel.asm["ptx"])),
    }


def compile_all(geometry, bias):
    """The resources of each kernel that any plan launches for this layer."""
    triton.runtime.driver.set_active(AbsentHopper())
    tensors = oracle.checkpoint(1, geometry.hidden, geometry.intermediate, bias=bias)
    layer = convert(tensors, geometry.top_k, precision=geometry.precision).layer
    layer, workspace = replace(layer, geometry=geometry), Workspace("cpu")
    kernels, run = {}, JITFunction.run

    def compile_only(function, *args, warmup, **kwargs):
        kernel = run(function, *args, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    with mock.patch.object(JITFunction, "run", compile_only):
        for plan in all_plans(geometry):
            for rows in (1, 16, 300):
                x, ids, weights = oracle.inputs(rows, geometry.hidden, 64, geometry.top_k)
                batch = Batch(x, ids, weights, None, torch.empty_like(x), workspace.fault)
                launch.run(layer, batch, workspace.reserve(geometry, rows), plan)
    return [_resources(kernel) for kernel in kernels.values()]
