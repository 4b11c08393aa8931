"""Under AS_GPU=8.0, say, a Hopper GPU runs the kernels that a GPU of that capability would get.

They have that GPU's family, precisions and shared memory. For an older GPU they are its very PTX,
assembled for Hopper. A newer GPU's PTX does not load there, so Triton then writes Hopper's.
"""

import os
from pathlib import Path

from dsv41_moe.kernels.moe import devices
from dsv41_moe.kernels.plans import Gpu


def pose():
    if not (asked := os.environ.get("AS_GPU")):
        return
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend

    major, minor = map(int, asked.split("."))
    devices.Gpu = lambda _, multiprocessors: Gpu((major, minor), multiprocessors)
    devices.gpu_of.cache_clear()
    if major < 9:
        target, assemble = GPUTarget("cuda", 10 * major + minor, 32), CUDABackend.make_cubin
        triton.runtime.driver.active.get_current_target = lambda: target
        CUDABackend.make_cubin = lambda *arguments: assemble(*arguments[:-1], 90)
        triton.knobs.cache.dir = str(Path(triton.knobs.cache.dir, "posing"))
