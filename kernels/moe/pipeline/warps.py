"""What the roles of a program have in common."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

LOADER_WARPS = gl.constexpr(2)
LOADER_THREADS = gl.constexpr(64)


@gluon.constexpr_function
def along(size: int, warps: int) -> gl.BlockedLayout:
    """Threads side by side, with `size` elements each."""
    return gl.BlockedLayout([size], [32], [warps], [0])


@gluon.jit
def copy_run(target: gl.shared_memory_descriptor, source: gl.tensor, count: gl.tensor) -> None:
    """Start copying `count` adjacent elements, or all if it is None. The rest become zeros."""
    VECTOR: gl.constexpr = 128 // target.dtype.primitive_bitwidth
    offsets = gl.arange(0, target.shape[0], along(VECTOR, LOADER_WARPS))
    if count is None:
        async_copy.async_load(target, source + offsets, cache_modifier=".cg")
    else:
        async_copy.async_load(target, source + offsets, offsets < count, cache_modifier=".cg")


@gluon.jit
def opaque(BOUND: gl.constexpr) -> gl.tensor:
    """A loop's bound, hidden from the compiler: unrolled, the loop would run out of registers."""
    bound = gl.to_tensor(BOUND)
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [bound], gl.int32, True, 1)


@gluon.jit
def leave() -> None:
    """End these warps, once their copies have landed. Every role must end so.

    Triton would send them round a loop, across which each role's addresses are kept in the
    registers of all the others.
    """
    gl.inline_asm_elementwise("cp.async.wait_all; exit; // $0", "=r", [], gl.int32, False, 1)
