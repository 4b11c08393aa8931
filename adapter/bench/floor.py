"""The least time that a call could take on this card, from ceilings measured on it."""

from collections.abc import Sequence
from math import inf
from statistics import mean

import msgspec
import torch
import triton
import triton.language as tl

from dsv41_moe.adapter.engine import LayerShape, Routed
from dsv41_moe.adapter.tuning.timing import microseconds
from dsv41_moe.adapter.workload import own_routes
from dsv41_moe.kernels.moe.devices import lacks_fp8

_BYTES_PER_WEIGHT = 17 / 32
_READ_WORDS, _READ_BLOCK = 1 << 29, 8192
_GEMM_SIZE = 8192


class Ceilings(msgspec.Struct, frozen=True):
    read_tb_per_s: float
    fp8_tflops: float
    """0 on a GPU that has no FP8."""
    bf16_tflops: float


@triton.jit
def _read(words: tl.tensor, peaks: tl.tensor, BLOCK: tl.constexpr) -> None:
    block = tl.load(words + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.store(peaks + tl.program_id(0), tl.max(block))


def measure_ceilings() -> Ceilings:
    """Read 2 GiB, and multiply two large random matrices in each precision."""
    words = torch.empty(_READ_WORDS, dtype=torch.int32, device="cuda").random_()
    peaks = words.new_empty(_READ_WORDS // _READ_BLOCK)
    left, right = torch.randn(2, _GEMM_SIZE, _GEMM_SIZE, dtype=torch.bfloat16, device="cuda")
    left8, right8 = left.to(torch.float8_e4m3fn), right.to(torch.float8_e4m3fn)
    one = torch.ones((), device="cuda")
    calls = {
        "read": lambda: _read[(len(peaks),)](words, peaks, _READ_BLOCK, num_warps=8),
        "fp8": lambda: torch._scaled_mm(
            left8, right8.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
        ),
        "bf16": lambda: left @ right.T,
    }
    if lacks_fp8(words.device):
        del calls["fp8"]
    times = {"fp8": inf} | microseconds({name: [call] for name, call in calls.items()})
    flops = 2 * _GEMM_SIZE**3
    return Ceilings(
        words.nbytes / times["read"] / 1e6, flops / times["fp8"] / 1e6, flops / times["bf16"] / 1e6
    )


def floor_us(
    shape: LayerShape, calls: Sequence[Routed], ceilings: Ceilings, precision: str
) -> float:
    """The longer of moving each byte once and doing each multiplication once."""
    weights = 3 * shape.hidden * shape.intermediate
    routes = [own_routes(shape, call) for call in calls]
    experts = mean(len(ids.unique()) for ids in routes)
    moved = experts * weights * _BYTES_PER_WEIGHT + 2 * calls[0].tokens.nbytes
    flops = 2 * weights * mean(map(len, routes))
    tflops = ceilings.fp8_tflops if precision == "fp8" else ceilings.bf16_tflops
    return max(moved / ceilings.read_tb_per_s, flops / tflops) / 1e6
