"""The plain Triton stages on the CPU. These run in a process that has TRITON_INTERPRET=1."""

from importlib import import_module

import torch

from dsv41_moe.kernels.moe import Workspace
from dsv41_moe.kernels.moe.call import Batch


def _stage(name):
    module = import_module(f"dsv41_moe.kernels.moe.stages.{name}")
    module.gdc_wait = module.gdc_launch_dependents = lambda: None  # launches do not overlap here
    return getattr(module, name)


def _dirty_buffers(geometry, rows):
    workspace = Workspace("cpu")
    buffers = workspace.reserve(geometry, rows)
    workspace.scratch.fill_(0xFF)
    return buffers, workspace.fault


def route(geometry, x, ids, expert_map, tile_tokens):
    buffers, fault = _dirty_buffers(geometry, len(x))
    batch = Batch(x, ids, ids.float(), expert_map, x, fault, None, tag=3)
    tile_count = _stage("route")(geometry, batch, buffers, tile_tokens)
    return {
        "tiles": buffers.tiles[:tile_count].tolist(),
        "sorted_routes": buffers.sorted_routes.tolist(),
        "route_experts": buffers.route_experts[: ids.numel()].tolist(),
        "tokens": buffers.tokens_fp8.float().tolist(),
        "scales": buffers.token_scales.tolist(),
        "fault": fault.item(),
    }


def quantize(rows):
    values = torch.zeros_like(rows, dtype=torch.float8_e4m3fn)
    scales = torch.zeros(len(rows))
    _stage("quantize")(rows, values, scales, len(rows) - 1, rows.shape[1])
    return values.float(), scales


def combine(geometry, partials, ids, weights):
    buffers, fault = _dirty_buffers(geometry, len(ids))
    buffers.partials[: partials.numel()] = partials.flatten()
    buffers.route_experts[: ids.numel()] = ids.flatten()
    out = torch.full_like(partials[:, 0], torch.nan)
    counters = torch.tensor([10, 2**40])
    _stage("combine")(Batch(out, ids, weights, None, out, fault, counters), buffers)
    return out, counters.tolist()
