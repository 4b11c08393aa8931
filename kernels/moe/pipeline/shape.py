"""The compile-time sizes of one GEMM."""

from collections.abc import Iterable
from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from dsv41_moe.kernels.moe.call import PackedLayer
from dsv41_moe.kernels.moe.stages.progress import when_activated
from dsv41_moe.kernels.moe.step import ceil_div
from dsv41_moe.kernels.plans import GROUP, PANEL, Gpu, Tiling, tile_widths
from dsv41_moe.kernels.plans.gpus import SHARED_KIB

_JOBS = 4
_REGISTER_FILE = 512
"""Of a multiprocessor, for each thread of a warpgroup."""
_SHARED_BYTES_SPARE = 2 << 10
"""Of a program: the driver's kilobyte, the barriers and alignment."""
_BOOKKEEPING_REGISTERS = 24


@dataclass(frozen=True)
class Shape:
    """A job is a block of weight rows by a tile of tokens. A step is some columns of a job."""

    wgmma: bool
    """Or else mma.sync, under which loaders keep their registers: Ampere and Ada move none."""
    gated: bool
    biased: bool
    sorted: bool
    quantizes: bool
    """Its tokens come in bf16, and are multiplied in FP8."""
    overlaps: bool
    """The second GEMM waits for each tile's positions, and not for a whole launch."""
    ready: int
    """The progress of a position that it may read."""
    experts: int
    top_k: int
    inputs: int
    outputs: int
    bits: int
    """Of an activation."""
    tokens: int
    """The most in a tile."""
    narrowest: int
    """The least width that a tile is multiplied at."""
    all_panels: int
    """Panels of 64 weight rows in an expert."""
    all_groups: int
    """Groups of 32 columns in a weight row."""
    consumers: int
    share: int
    """Panels of a consumer."""
    panels: int
    """Panels of a block."""
    last_panels: int
    """Those of an expert's last block."""
    blocks: int
    """Blocks of an expert."""
    dealt: int
    run: int
    groups: int
    """Groups of a step."""
    steps: int
    """Steps of a job, of which the last may be short."""
    piece: int
    """Groups that are decoded at once."""
    stages: int
    """Steps that shared memory holds."""
    jobs: int
    """Jobs that shared memory holds the notes of."""
    shared_bytes: int
    """At most, of a program, with what the driver takes."""
    registers: int
    """Of a consumer's thread."""
    operand_registers: int
    """Those left for sums and decoded weights."""
    loader_registers: int


@gluon.constexpr_function
def constants(items: Iterable[tuple[str, int]]) -> Shape:
    """In a kernel, a shape from its items: Triton's hooks take no argument that is not JSON.

    Its sizes are marked as constants, or Triton would make tensors of them.
    """
    return Shape(**{name: gl.constexpr(size) for name, size in items})


def _registers(tiling: Tiling, tokens: int, bits: int) -> tuple[int, int]:
    """Of a consumer's thread and of a loader's, under wgmma."""
    warpgroups = tiling.consumers + 1
    allowed = _REGISTER_FILE // tiling.resident // warpgroups // 8 * 8 * warpgroups
    loader = 72 if tokens == 128 else 56 if tokens == 64 or (tokens, bits) == (1, 8) else 40
    wanted = ceil_div(tiling.share * tokens, 16) * 8 + 48 + max(32, tiling.piece * bits)
    return min((allowed - loader) // tiling.consumers // 8 * 8, wanted), loader


def describe(layer: PackedLayer, gpu: Gpu, tiling: Tiling, most: int, *, gated: bool) -> Shape:
    """For tiles of at `most` this many tokens."""
    geometry = layer.geometry
    widths = geometry.hidden, geometry.intermediate
    inputs, outputs = widths if gated else reversed(widths)
    bits = 8 if geometry.precision == "fp8" else 16
    registers, loader = _registers(tiling, most, bits)
    sort, narrowest, tokens = most > 1, min(tile_widths(most)), max(tile_widths(most))
    quantizes = bits == 8 and not sort
    all_panels = when_activated(geometry) if gated else ceil_div(outputs, PANEL)
    panels, steps = tiling.consumers * tiling.share, ceil_div(inputs, tiling.depth)

    stage = tiling.depth * (panels * PANEL + tokens * bits // 4) // 2
    stage += tiling.depth * panels * bits // 8
    notes = _JOBS * (5 * panels * PANEL + 8 * tokens)
    results = tiling.consumers * tokens * (PANEL if gated else 2 * PANEL)
    row = 2 * steps * tiling.depth if quantizes else 0
    shared, fixed = SHARED_KIB[gpu.capability] << 10, _SHARED_BYTES_SPARE + notes + results + row
    if 2 * stage + fixed > shared and tiling.depth > 2 * GROUP:
        return describe(layer, gpu, tiling._replace(depth=tiling.depth // 2), most, gated=gated)
    room = shared // tiling.resident - fixed
    stages = max(2, min(room // stage, tiling.stages))  # at worst, fewer programs are resident
    if stages >= steps and tokens >= 32:
        stages -= stages % steps

    return Shape(
        wgmma=layer.family == "hopper",
        gated=gated,
        biased=(layer.gate_up if gated else layer.down).bias is not None,
        sorted=sort,
        quantizes=quantizes,
        # In bf16 there is no quantiser to hide, and the widest tiles lose more than they gain.
        overlaps=sort and (bits == 8 or tokens < 128),
        ready=when_activated(geometry) + (bits == 8),
        experts=geometry.experts,
        top_k=geometry.top_k,
        inputs=inputs,
        outputs=outputs,
        bits=bits,
        tokens=tokens,
        narrowest=narrowest,
        all_panels=all_panels,
        all_groups=inputs // GROUP,
        consumers=tiling.consumers,
        share=tiling.share,
        panels=panels,
        last_panels=(all_panels - 1) % panels + 1,
        blocks=ceil_div(all_panels, panels),
        dealt=tiling.dealt,
        run=tiling.run,
        groups=tiling.depth // GROUP,
        steps=steps,
        piece=tiling.piece,
        stages=stages,
        jobs=_JOBS,
        shared_bytes=stages * stage + fixed,
        registers=registers,
        operand_registers=registers - _BOOKKEEPING_REGISTERS,
        loader_registers=loader,
    )


def mean_registers(shape: Shape) -> int:
    """What a program starts with for each thread, before the loaders give theirs up."""
    total = shape.consumers * shape.registers + shape.loader_registers
    return ceil_div(total, 8 * (shape.consumers + 1)) * 8
