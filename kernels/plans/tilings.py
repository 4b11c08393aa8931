"""How each plan's two GEMMs are built, in each family of kernels and each precision."""

from typing import NamedTuple

from dsv41_moe.kernels.plans.geometry import Precision
from dsv41_moe.kernels.plans.gpus import Family


class Tiling(NamedTuple):
    """How the programs of one GEMM are built."""

    consumers: int
    """Warpgroups that multiply."""
    share: int
    """Panels of 64 weight rows that each takes."""
    depth: int
    """Columns of one step: a power of two from 64. It halves until two fit in shared memory."""
    piece: int
    """Groups of 32 columns that are decoded at once: a power of two."""
    resident: int = 1
    """Programs on a multiprocessor."""
    run: int = 1
    """Jobs that a program draws at once."""
    dealt: int = 0
    """The percentage of jobs that is dealt out evenly before any is drawn."""
    stages: int = 12
    """The most steps in shared memory."""


TILINGS: dict[tuple[Family, Precision], dict[str, tuple[Tiling, Tiling]]] = {
    # Under t1a the first GEMM takes over half of the shared memory. So it has one program on a
    # multiprocessor, and the second GEMM's can be there early.
    ("hopper", "fp8"): {
        "t1a": (Tiling(1, 1, 512, 8, stages=6), Tiling(2, 1, 256, 4, resident=2)),
        "t1b": (Tiling(1, 1, 256, 4, resident=3), Tiling(1, 8, 64, 2, resident=3)),
        "t8a": (Tiling(1, 1, 256, 4, resident=3), Tiling(1, 2, 256, 4, resident=3)),
        "t8b": (Tiling(1, 1, 512, 4, resident=3), Tiling(1, 2, 256, 4, resident=3, dealt=50)),
        "t16": (Tiling(2, 1, 256, 4, resident=2), Tiling(2, 2, 128, 2, resident=2, dealt=50)),
        "t32": (Tiling(2, 1, 256, 4, resident=2), Tiling(1, 3, 128, 2, 3, run=2, dealt=50)),
        "t64": (Tiling(2, 1, 256, 2, resident=2), Tiling(1, 3, 128, 2, 2, run=2, dealt=50)),
        "t128": (Tiling(3, 1, 256, 2), Tiling(2, 2, 128, 2, run=2, dealt=60)),
    },
    ("hopper", "bf16"): {
        "t1a": (Tiling(3, 1, 256, 4, stages=5), Tiling(1, 1, 256, 4, resident=2, stages=6)),
        "t1b": (Tiling(3, 1, 256, 2, resident=2), Tiling(1, 1, 256, 2, resident=4)),
        "t8a": (Tiling(1, 2, 256, 2, resident=3), Tiling(1, 2, 256, 2, resident=3)),
        "t8b": (Tiling(1, 3, 256, 2, resident=3), Tiling(1, 2, 256, 2, resident=4)),
        "t16": (Tiling(1, 3, 128, 2, resident=3), Tiling(1, 2, 256, 2, resident=3)),
        "t32": (Tiling(1, 3, 128, 2, resident=3), Tiling(1, 3, 128, 2, resident=3)),
        "t64": (Tiling(1, 3, 128, 2, resident=2), Tiling(1, 3, 128, 2, resident=2)),
        "t128": (Tiling(3, 1, 128, 4), Tiling(3, 1, 128, 4)),
    },
    # Fitted on an H100. A consumer's panels share their loads of tokens, so wide tiles take two.
    ("mma", "fp8"): {
        "t1a": (Tiling(1, 1, 512, 4, stages=6), Tiling(1, 2, 256, 2, resident=2)),
        "t1b": (Tiling(1, 1, 256, 2, resident=3), Tiling(1, 4, 128, 2, resident=3)),
        "t8a": (Tiling(1, 1, 256, 2, resident=3), Tiling(1, 2, 256, 2, resident=3)),
        "t8b": (Tiling(1, 1, 512, 4, resident=3), Tiling(2, 2, 128, 2, resident=2, dealt=50)),
        "t16": (Tiling(2, 1, 256, 2, resident=2), Tiling(1, 2, 128, 1, resident=3, dealt=50)),
        "t32": (Tiling(1, 2, 256, 1, resident=2), Tiling(1, 2, 128, 1, 2, run=2, dealt=50)),
        "t64": (Tiling(1, 2, 128, 1, resident=2), Tiling(1, 2, 128, 1, 2, run=2, dealt=50)),
        "t128": (Tiling(1, 2, 64, 1), Tiling(2, 1, 64, 1, run=2, dealt=60)),
    },
    ("mma", "bf16"): {
        "t1a": (Tiling(1, 1, 256, 4, resident=3), Tiling(1, 1, 256, 4, resident=2, stages=6)),
        "t1b": (Tiling(2, 1, 256, 2, resident=2), Tiling(1, 1, 256, 2, resident=3)),
        "t8a": (Tiling(1, 2, 256, 2, resident=3), Tiling(1, 2, 256, 2, resident=3)),
        "t8b": (Tiling(2, 1, 256, 2, resident=3), Tiling(1, 1, 256, 2, resident=4)),
        "t16": (Tiling(1, 2, 256, 2, resident=3), Tiling(1, 2, 256, 2, resident=3)),
        "t32": (Tiling(1, 3, 128, 1, resident=2), Tiling(1, 3, 128, 1, resident=2)),
        "t64": (Tiling(2, 2, 128, 1), Tiling(2, 2, 128, 1)),
        "t128": (Tiling(1, 2, 128, 1), Tiling(1, 2, 128, 1)),
    },
}
"""By a plan's name: the first GEMM's, and then the second's."""
