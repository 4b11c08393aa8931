"""The GPUs that the kernels can be compiled for."""

from typing import Literal, NamedTuple

from dsv41_moe.kernels.plans.geometry import Precision

Family = Literal["hopper", "mma"]
"""By their inner product: Hopper's wgmma, or mma.sync, which every one of these GPUs has."""
Capability = tuple[int, int]

HOPPER = 9, 0
SHARED_KIB: dict[Capability, int] = {
    (8, 0): 164,
    (8, 6): 100,
    (8, 9): 100,
    HOPPER: 228,
    (10, 0): 228,
    (10, 3): 228,
    (12, 0): 100,
    (12, 1): 100,
}
"""The shared memory of a multiprocessor. The driver takes one KiB of it for each program."""
SUPPORTED = "an NVIDIA GPU of compute capability " + ", ".join(f"{a}.{b}" for a, b in SHARED_KIB)


class Gpu(NamedTuple):
    """A GPU goes by what it is, and not by its name."""

    capability: Capability
    multiprocessors: int

    @property
    def families(self) -> tuple[Family, ...]:
        """Those that run on it, the fastest first."""
        if self.capability == HOPPER:
            return "hopper", "mma"
        return ("mma",) if self.capability in SHARED_KIB else ()

    @property
    def precisions(self) -> tuple[Precision, ...]:
        """Ampere's tensor cores have no FP8."""
        return ("fp8", "bf16") if self.capability >= (8, 9) else ("bf16",)
