"""The plain Triton stages on the CPU. These run in a process that has TRITON_INTERPRET=1."""

from importlib import import_module

import torch

from dsv41_moe.kernels.moe import Workspace
from dsv41_moe.kernels.moe.call import Batch
from dsv41_moe.kernels.plans import Geometry


def _stage(name):
    """Launches do not overlap here, so nothing has to wait."""
    module = import_module(f"dsv41_moe.kernels.moe.stages.{name}")
    launches = "await_earlier_launch", "let_next_launch_start", "outlast_earlier_launches"
    for wait in (*launches, "await_progress"):
        setattr(module, wait, lambda *_: None)
    return module


def _run(steps, batch):
    for step in steps:
        step.kernel[(step.programs(batch.rows),)](*step.values(batch))


def _dirty_buffers(geometry, rows):
    workspace = Workspace("cpu")
    buffers = workspace.reserve(geometry, rows)
    workspace.scratch.fill_(0xFF)
    return buffers, workspace.fault


def route(geometry, x, ids, expert_map, tile_tokens):
    buffers, fault = _dirty_buffers(geometry, len(x))
    stage = _stage("route")
    steps = stage.route_steps(geometry, buffers, tile_tokens, stage.sort_for(ids.numel()))
    _run(steps, Batch(x, ids, ids.float(), expert_map, x, fault, None))
    tile_count, *drawn, served = buffers.header.tolist()
    return {
        "tiles": buffers.tiles[:tile_count].tolist(),
        "drawn": drawn,
        "progress": buffers.progress[:served].tolist(),
        "sorted_routes": buffers.sorted_routes.tolist(),
        "tokens": buffers.tokens_fp8.float().tolist(),
        "scales": buffers.token_scales.tolist(),
    }


def quantize(rows):
    """All but the last."""
    geometry = Geometry(1, 32, rows.shape[1], 1, "fp8")
    buffers, fault = _dirty_buffers(geometry, len(rows))
    buffers.activated[: rows.numel()] = rows.flatten()
    buffers.activated_scales.zero_()
    buffers.progress.zero_()
    buffers.header[3] = len(rows) - 1
    step = _stage("quantize").requantize_step(geometry, buffers)
    _run([step], Batch(rows[:-1], None, None, None, None, fault, None))
    values = buffers.activated_fp8[: rows.numel()].float().view_as(rows)
    return values, buffers.activated_scales[: len(rows)].clone(), buffers.progress.tolist()


def combine(geometry, partials, ids, weights):
    buffers, fault = _dirty_buffers(geometry, len(ids))
    buffers.partials[: partials.numel()] = partials.flatten()
    out = torch.full_like(partials[:, 0], torch.nan)
    counters = torch.tensor([10, 2**40])
    step = _stage("combine").combine_step(geometry, buffers)
    _run([step], Batch(out, ids, weights, None, out, fault, counters, tag=3))
    return out, counters.tolist(), fault.item()
