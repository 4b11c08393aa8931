"""Graph coverage, from the real configuration of each pinned vLLM."""

import pytest

from dsv41_moe.adapter.notation import parse_sizes
from dsv41_moe.adapter.planning import cover, plan_layer, ungraphed_batches
from dsv41_moe.adapter.planning.launch import Launch
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.vllm.defaults import DEFAULTS as VLLM
from dsv41_moe.kernels.plans import Geometry
from tests.adapter import sources
from tests.adapter.apart import in_vllm

pytestmark = pytest.mark.vllm

OURS = parse_sizes("1-8,10,12,14,16")
# Tokens, requests, speculative tokens, and the compilation flags.
DEFAULTS = {
    "serve": (8192, 1024, 0, {}),
    "dspark": (8192, 1024, 5, {}),
    "few": (8192, 8, 5, {}),
    "odd": (4100, 37, 0, {}),
    "tight": (300, 21, 5, {}),
}
CASES = DEFAULTS | {
    "listed": (8192, 32, 5, {"decode_cudagraph_capture_request_sizes": [*OURS, *range(17, 33)]}),
    "decode only": (8192, 64, 5, {"cudagraph_mode": "FULL_DECODE_ONLY"}),
    "piecewise": (8192, 700, 0, {"cudagraph_mode": "PIECEWISE"}),
    "eager": (8192, 16, 0, {"cudagraph_mode": "NONE"}),
    "mended": (8192, 1024, 5, {"max_decode_cudagraph_capture_requests": 1024}),
    "mended piecewise": (
        8192,
        700,
        0,
        {"cudagraph_mode": "PIECEWISE", "max_prefill_cudagraph_capture_tokens": 700},
    ),
}
GEOMETRY = Geometry(384, 5120, 576, 6, "fp8")


@pytest.fixture(scope="module", params=sources.RELEASES)
def engine(request, tmp_path_factory):
    source, folder = sources.release_folder(request.param), tmp_path_factory.mktemp("model")
    return in_vllm("graphs:limits_and_graphs", folder, CASES, source=source)


@pytest.mark.parametrize("case", CASES)
def test_by_default_every_graph_has_a_capacity_of_its_own(engine, case):
    for limits, graph_rows in engine[case].values():
        plan = plan_layer(GEOMETRY, 384, limits, Settings())
        assert cover(limits).rows == graph_rows
        assert bool(graph_rows) == (case != "eager")
        assert graph_rows <= set(plan.capacities)
        assert plan.uncovered_rows == plan.dropped == []


def test_batch_sizes_that_are_left_out_are_named_in_rows(engine):
    for role, width in (("target", 6), ("draft", 5)):
        limits, _ = engine["listed"][role]
        plan = plan_layer(GEOMETRY, 384, limits, Settings(graph_bs=OURS))
        assert plan.uncovered_rows == [width * batch for batch in range(17, 33)]


@pytest.mark.parametrize(
    ("case", "batches", "flag", "mended"),
    [
        ("dspark", "86-1024", "max_decode_cudagraph_capture_requests=1024", "mended"),
        ("piecewise", "513-700", "max_prefill_cudagraph_capture_tokens=700", "mended piecewise"),
        ("eager", "1-16", "--enforce-eager", "few"),
    ],
)
def test_batches_with_no_graph_are_named_with_a_flag_that_mends_them(
    engine, case, batches, flag, mended
):
    limits, _ = engine[case]["target"]
    assert ungraphed_batches(limits) == list(parse_sizes(batches))
    assert flag in limits.graph_remedy
    assert not any(ungraphed_batches(limits) for limits, _ in engine[mended].values())


@pytest.mark.parametrize("case", DEFAULTS)
def test_the_plan_command_assumes_what_the_engine_would_choose(engine, case):
    max_tokens, max_requests, spec_tokens, _ = CASES[case]
    for role, (limits, _) in engine[case].items():
        launch = Launch(spec_tokens=spec_tokens, max_tokens=max_tokens, max_requests=max_requests)
        assert VLLM.limits(launch, "deepseek", role == "draft") == limits
