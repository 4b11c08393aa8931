"""vLLM's real layers, found through the installed entry point, against float64."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from tests.adapter import sources
from tests.adapter.apart import in_vllm

pytestmark = pytest.mark.vllm

# Wider than the kernels' own: each rank rounds its sum to bf16, and the all-reduce rounds again.
BOUNDS = {"fp8": 0.06, "bf16": 0.005}
ON_A_CPU = {"tp2": (2, False), "ep2": (2, True), "tp1": (1, False)}
ON_A_GPU = {"gpu": (1, False)}


@pytest.fixture(scope="module", params=[*ON_A_CPU, pytest.param("gpu", marks=pytest.mark.gpu)])
def setup(request):
    return request.param


@pytest.fixture(scope="module", params=sources.RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    """The setups of a device take turns in the same processes, one for each rank."""

    @cache
    def results(release, gpu):
        folder, setups = tmp_path_factory.mktemp("ranks"), ON_A_GPU if gpu else ON_A_CPU
        source, count = sources.release_folder(release), 1 if gpu else 2

        def run(index):
            return in_vllm("ranks:run_layers", folder, index, setups, gpu=gpu, source=source)

        with ThreadPoolExecutor(count) as threads:
            return list(threads.map(run, range(count)))

    return results


@pytest.fixture(scope="module")
def ranks(setup, release, processes):
    return [each[setup] for each in processes(release, setup == "gpu") if setup in each]


@pytest.mark.parametrize(
    ("family", "expected"), [("deepseek", "fp8"), ("gpt-oss", "bf16"), ("plain", "bf16")]
)
def test_every_rank_gives_the_whole_layers_output(setup, release, ranks, family, expected):
    for layer in (rank[family] for rank in ranks):
        assert layer["release"] == release
        assert layer["backend"] == ("hopper" if setup == "gpu" else "reference")
        assert layer["precision"] == expected
        assert layer["error"] < BOUNDS[expected]


def test_scales_too_wide_for_fp8_on_one_rank_move_all_ranks_to_bf16(ranks):
    assert {rank["wide"]["precision"] for rank in ranks} == {"bf16"}
    assert max(rank["wide"]["error"] for rank in ranks) < BOUNDS["bf16"]


def test_the_engine_owns_the_converted_weights_where_it_loaded_them(ranks):
    layers = [layer for rank in ranks for layer in rank.values()]
    assert all(layer["in_place"] and layer["engine_owns_all"] for layer in layers)


def test_a_call_runs_no_operator_but_our_kernels(ranks):
    assert [op for rank in ranks for layer in rank.values() for op in layer["operators"]] == []


def test_going_around_the_modular_kernel_changes_nothing(ranks):
    for layer in (layer for rank in ranks for layer in rank.values()):
        assert layer["same_bits"]
        assert layer["no_rows"]
        assert all(ours == kernels for ours, kernels in layer["answers"])


def test_what_the_routers_make_of_logits_that_are_not_finite_is_no_fault(ranks):
    assert {layer["not_finite"] for rank in ranks for layer in rank.values()} == {(True, 0)}
