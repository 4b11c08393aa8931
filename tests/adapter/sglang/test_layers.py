"""SGLang's real layers, found through the installed entry point, against float64."""

from functools import partial

import pytest

from dsv41_moe.adapter.sglang.target import SGLANG
from tests.adapter import sources
from tests.adapter.apart import in_sglang

pytestmark = pytest.mark.sglang

BOUNDS = {"fp8": 0.06, "bf16": 0.005}
PRECISIONS = {"deepseek": "fp8", "gpt-oss": "bf16", "plain": "bf16"}
# By ranks and by how many of them share out the experts: a rank's experts, and its columns of
# DeepSeek's 2304, gpt-oss's 2880 and a plain layer's 256.
SHARDS = {
    (1, 1): (8, 2304, 2880, 256),
    (2, 1): (8, 1152, 1440, 128),
    (4, 1): (8, 576, 736, 64),
    (8, 1): (8, 288, 384, 32),
    (2, 2): (4, 2304, 2880, 256),
    (8, 2): (4, 576, 736, 64),
    (8, 8): (1, 2304, 2880, 256),
}
CASES = {
    f"{family}-tp{ranks}-ep{ep}": ((family, ranks, ep), {}, (experts, columns))
    for (ranks, ep), (experts, *widths) in SHARDS.items()
    for family, columns in zip(PRECISIONS, widths, strict=True)
} | {
    "a rank that has only padding": (("gpt-oss", 4, 1, 160), {}, (8, 64)),
}
# What SGLang makes of `auto` decides how it would pad a layer, and which ids it would hand over.
CASES |= {
    f"{family} under {backend}": ((family, 4, 2, 192), {"moe_runner_backend": backend}, (4, 96))
    for family in ("deepseek", "gpt-oss")
    for backend in ("flashinfer_mxfp4", "marlin")
}


@pytest.fixture(scope="module", params=sources.SGLANG_CASES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def run(release, device):
    return partial(in_sglang, gpu=device == "cuda", source=sources.release_folder(release, SGLANG))


@pytest.fixture(scope="module")
def layers(run):
    return run("ranks:run_layers", {name: case[:2] for name, case in CASES.items()})


@pytest.mark.parametrize("case", CASES)
def test_the_sum_over_all_ranks_is_the_whole_layers_output(release, device, layers, case):
    ((family, *_), _, shard), (error, reports) = CASES[case], layers[case]
    backend = "hopper" if device == "cuda" else "reference"
    assert layers["release"] == release
    assert reports == {(*shard, PRECISIONS[family], backend, True)}
    assert error < BOUNDS[PRECISIONS[family]]


def test_a_draft_layer_loads_through_dsparks_own_loader(layers):
    assert layers["draft"] < BOUNDS["fp8"]


def test_a_call_adds_no_kernel_to_ours_may_be_empty_and_compiles_with_no_graph_break(layers):
    whole, bare, compiled_agrees, empty = layers["calls"]
    assert whole == bare
    assert compiled_agrees
    assert empty == (0, 96)


def test_what_the_router_makes_of_logits_that_are_not_finite_is_no_fault(layers):
    assert layers["not finite"] == 0
