"""Gluon has no interpreter: without a GPU, its kernels are compiled and their resources read."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from unittest.mock import Mock

import pytest

from dsv41_moe.kernels.moe import Refusal
from dsv41_moe.kernels.moe.call import PackedLayer
from dsv41_moe.kernels.moe.pipeline.shape import describe
from dsv41_moe.kernels.plans import PLANS, TILINGS, Geometry, Gpu
from tests.kernels import offline

HOPPER_SHARED_BYTES = 227 << 10
TINY = Geometry(8, 64, 64, 2, "bf16")
LAYERS = {
    "v41-tp4": (Geometry(384, 5120, 576, 6, "fp8"), False),
    "oss120": (Geometry(128, 2880, 2880, 4, "bf16"), True),
    "odd-fp8": (Geometry(70, 224, 96, 16, "fp8"), True, ("t1b", "t16", "t128")),
}
SHARED_LIMITS = {80: 163 << 10, 89: 99 << 10, 100: 227 << 10, 120: 99 << 10, 121: 99 << 10}
"""Of one program, from CUDA's table of compute capabilities."""
MMA = {
    80: [("bf16", "t1a"), ("bf16", "t64")],
    89: [("fp8", "t1a"), ("fp8", "t32")],
    100: [("fp8", "t8a")],
    120: [("bf16", "t128")],
    121: [("fp8", "t1b"), ("fp8", "t128")],
}
"""Each GPU compiles a few plans, which show that the bytes planned for the others will do."""


@pytest.fixture(scope="module")
def builds():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        yield {
            "second": processes.submit(offline.second_layers, TINY),
            **{name: processes.submit(offline.compile_all, *each) for name, each in LAYERS.items()},
            **{gpu: processes.submit(offline.compile_mma, gpu, each) for gpu, each in MMA.items()},
            "launches": processes.submit(offline.launches, TINY),
            "instrumented": processes.submit(offline.bind_instrumented, TINY),
        }


@pytest.mark.parametrize("name", LAYERS)
def test_every_kernel_compiles_for_hopper_with_no_spill_and_no_stall_after_each_wgmma(builds, name):
    kernels, _ = builds[name].result()
    gemms = [kernel for kernel in kernels if kernel["name"] == "grouped_gemm"]
    assert len(gemms) >= 6
    operand = {"fp8": "e4m3", "bf16": "bf16"}[LAYERS[name][0].precision]
    assert all(kernel["wgmma"] == {operand} for kernel in gemms)
    assert [kernel for kernel in kernels if kernel["spilled"] or kernel["serialised"]] == []
    assert max(kernel["shared"] for kernel in kernels) <= HOPPER_SHARED_BYTES


@pytest.mark.parametrize("gpu", MMA)
def test_the_mma_family_compiles_for_each_other_gpu_within_the_bytes_planned(builds, gpu):
    kernels = builds[gpu].result()
    gemms = [kernel for kernel in kernels if kernel["planned"]]
    operands = [{{"fp8": "e4m3", "bf16": "bf16"}[precision]} for precision, _ in MMA[gpu]]
    assert [kernel["mma"] for kernel in gemms] == [each for each in operands for _ in range(2)]
    assert all(kernel["shared"] + 1024 <= kernel["planned"]["shared_bytes"] for kernel in gemms)
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_LIMITS[gpu]
    assert {kernel["dependent"] for kernel in kernels} == {gpu >= 90}
    if gpu != 100:  # where ptxas widens FP8 operands, in registers
        assert [kernel for kernel in kernels if kernel["spilled"]] == []


@pytest.mark.parametrize("gpu", SHARED_LIMITS)
@pytest.mark.parametrize("width", [32, 2880, 7168, 32768])
def test_the_bytes_planned_fit_each_gpu_under_every_plan(gpu, width):
    card, weights = Gpu(divmod(gpu, 10), 1), Mock()
    for precision, plan, gated in product(card.precisions, PLANS.values(), (True, False)):
        layer = PackedLayer(Geometry(8, width, width, 2, precision), None, weights, weights, "mma")
        tiling = TILINGS["mma", precision][plan.name][not gated]
        shape = describe(layer, card, tiling, plan.tokens, gated=gated)
        assert shape.shared_bytes - 1024 <= SHARED_LIMITS[gpu], (precision, plan, gated)


@pytest.mark.parametrize("name", LAYERS)
def test_after_the_warm_up_no_plan_row_count_or_input_type_compiles(builds, name):
    _, compiled_late = builds[name].result()
    assert compiled_late == []


def test_a_layer_that_differs_in_nothing_baked_shares_every_kernel(builds):
    outcomes = builds["second"].result()
    keys, compiled = outcomes["first"]
    assert {"grouped_gemm", "_route", "_combine"} <= compiled
    assert outcomes["activation"] == (0, set())
    assert outcomes["bias"][0] == keys > 0


def test_one_key_for_two_baked_values_is_refused_by_the_values_name(builds):
    refusal = builds["second"].result()["bias left out of the key"]
    assert refusal.found.startswith("one key was asked for launch 1 (grouped_gemm) SIZES = ")


def test_a_bound_launch_hands_the_driver_what_triton_itself_would(builds):
    ours, tritons = builds["launches"].result()
    assert len(ours) == 4
    assert ours == tritons


def test_a_kernel_that_triton_has_instrumented_is_refused_by_name(builds):
    with pytest.raises(Refusal, match=r"Triton has instrumented _route\."):
        builds["instrumented"].result()


def test_a_cache_that_is_cut_short_or_cannot_be_written_stops_no_warm_up(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:

        def compiled(folder=tmp_path):
            return process.submit(offline.through_a_cache, folder).result()

        sizes, built = compiled()
        assert (built, compiled()) == (4, (sizes, 0))
        for pattern in ("_combine.cubin", "_combine.json", "__grp___combine.json"):
            (path,) = tmp_path.glob(f"*/{pattern}")
            path.write_bytes(path.read_bytes()[:-2])
            assert (compiled(), compiled()) == ((sizes, 1), (sizes, 0))
        assert compiled(path / "under a file") == (sizes, 4)
