"""compute-sanitizer on every plan, with each buffer in an allocation of its own and of its size."""

import os
import shutil
import subprocess
import sys
from dataclasses import fields, replace
from itertools import product
from pathlib import Path

import pytest
import torch

from dsv41_moe.adapter.layer import Runtime
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.kernels.moe import Workspace
from dsv41_moe.kernels.moe.call import Batch
from dsv41_moe.kernels.plans import PLANS, scratch_bytes
from tests import oracle
from tests.kernels.helpers import convert
from tests.kernels.posing import pose

KERNELS = "grouped_gemm|_route|_place_routes|_requantize|_combine"
EXPERTS, HIDDEN, INTERMEDIATE, TOP_K = 7, 608, 288, 3


def calls(precision, too_short):
    """With padding, ids that name no expert, and a ledger in host memory."""
    from dsv41_moe.kernels.moe.pipeline import launch

    pose()
    tensors = oracle.checkpoint(EXPERTS, HIDDEN, INTERMEDIATE, bias=True, device="cuda")
    experts, runtime = convert(tensors, TOP_K, precision=precision), Runtime(Settings())
    maps = None, torch.tensor([6, -1, 0, 99, 3, -7, 1], device="cuda")
    plans, rows_made = [*PLANS.values()], 0
    for plan, rows, expert_map in product(plans[: 1 if too_short else None], (1, 43, 343), maps):
        workspace = Workspace(limit=scratch_bytes(experts.geometry, rows))
        shared = workspace.reserve(experts.geometry, rows)
        buffers = replace(
            shared, **{f.name: getattr(shared, f.name).clone() for f in fields(shared)[1:]}
        )
        runtime._enter_in_ledger(experts, [workspace])
        x, ids, weights = oracle.inputs(rows, HIDDEN, EXPERTS, TOP_K, device="cuda")
        ids[1::5, 0], ids[2::7, 1], ids[3::11, 2], ids[4::13, 0] = -1, EXPERTS, 2**31 - 1, -(2**31)
        out = torch.empty_like(x.flatten()[: x.numel() - 8 * too_short])
        batch = Batch(x, ids, weights, expert_map, out, workspace.fault, experts.counters)
        launch.Launcher(experts.layer)(batch, buffers, plan)
        torch.cuda.synchronize()
        rows_made += experts.counters[1].item()
    print(f"{rows_made} rows, fault {runtime.ledger.fault()}")


def memcheck(precision, too_short=False):
    program = f"from {__name__} import calls; calls({precision!r}, {too_short})"
    command = ["compute-sanitizer", "--tool=memcheck", "--kernel-name", f"regex={KERNELS}"]
    command.append("--report-api-errors=no")  # the sanitizer fails one of Triton's own set-up calls
    return subprocess.run(
        [*command, "--error-exitcode=9", "--print-limit=3", sys.executable, "-c", program],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]


def test_no_kernel_touches_memory_out_of_bounds(precision):
    result = memcheck(precision)
    print(result.stdout)
    assert result.returncode == 0, result.stdout
    assert f"{len(PLANS) * 2 * (1 + 43 + 343)} rows, fault 1" in result.stdout
    assert "ERROR SUMMARY: 0 errors" in result.stdout


def test_the_sanitizer_sees_an_output_that_is_sixteen_bytes_short():
    assert "Invalid __global__ write" in memcheck("bf16", too_short=True).stdout
