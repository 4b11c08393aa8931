"""The compile-time sizes of one GEMM."""

from dataclasses import dataclass

from triton.experimental import gluon


@dataclass(frozen=True)
class Shape:
    """Fields only: Triton's cache notices a change to `describe`, and none to a method here."""

    gated: bool
    top_k: int
    inputs: int
    outputs: int
    all_panels: int
    """Panels of 64 weight rows in an expert."""
    all_groups: int
    """Groups of 32 columns in a weight row."""
    panels: int
    """Panels of a thread block."""
    groups: int
    """Groups of a pipeline step."""
    head: int
    """Groups of the first step, which is short if the rest would not divide."""
    stages: int


@gluon.constexpr_function
def describe(
    gated: bool, top_k: int, inputs: int, outputs: int, rows: int, depth: int, stages: int
) -> Shape:
    all_groups, groups = inputs // 32, depth // 32
    return Shape(
        gated=gated,
        top_k=top_k,
        inputs=inputs,
        outputs=outputs,
        all_panels=((2 * outputs if gated else outputs) + 63) // 64,
        all_groups=all_groups,
        panels=rows // 64,
        groups=groups,
        head=(all_groups - 1) % groups + 1,
        stages=stages,
    )
