"""Programmatic dependent launch. Before Hopper there is none, and launches follow one another."""

import triton
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq


@triton.jit
def await_earlier_launch() -> None:
    if cuda_capability_geq(9, 0):
        gdc_wait()


@triton.jit
def let_next_launch_start() -> None:
    if cuda_capability_geq(9, 0):
        gdc_launch_dependents()
