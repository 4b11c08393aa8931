"""vLLM's real layers across engines, and through a server's life, against float64."""

import pytest

from dsv41_moe.adapter.planning.launch import Launch
from dsv41_moe.adapter.preflight.model import ExpertLayers
from dsv41_moe.adapter.preflight.shards import shards
from dsv41_moe.adapter.vllm.defaults import DEFAULTS
from dsv41_moe.kernels.faults import NO_WEIGHTS
from tests.adapter.apart import in_vllm

pytestmark = pytest.mark.vllm

# Each of four ranks rounds its sum to bf16, and so does each sum over ranks.
BOUNDS = {"fp8": 0.06, "bf16": 0.006}
MODES = "direct", "layerwise"
GATHERED = "MoEPrepareAndFinalizeNaiveDPEPModular"


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return in_vllm("spread:run_all", tmp_path_factory.mktemp("ranks"))


@pytest.fixture(scope="module")
def ranks(found):
    return found["ranks"]


@pytest.fixture(scope="module")
def alone(found):
    return found["alone"]


# The precision, the most rows that a call can have, and the class that moves them.
SERVED = {
    "dp4": ("fp8", 48, GATHERED),
    "dp4 gpt-oss": ("bf16", 48, GATHERED),
    "dp2 tp2": ("fp8", 24, GATHERED),
    "dp4 ep": ("fp8", 48, GATHERED),
    "dp2 tp2 ep": ("fp8", 24, GATHERED),
    "dp2 tp2 ep sp": ("fp8", 24, GATHERED),
    "deepep_high_throughput": ("fp8", 24, "DeepEPHTPrepareAndFinalize"),
    "deepep_v2": ("fp8", 32, "DeepEPV2PrepareAndFinalize"),
    "flashinfer_nvlink_one_sided": ("fp8", 24, "FlashInferNVLinkOneSidedPrepareAndFinalize"),
    "flashinfer_nvlink_two_sided": ("fp8", 24, "FlashInferNVLinkTwoSidedPrepareAndFinalize"),
    "flashinfer_all2allv": ("fp8", 24, "FlashInferNVLinkTwoSidedPrepareAndFinalize"),
}


@pytest.mark.parametrize("case", SERVED)
def test_each_engine_gets_its_own_tokens_output(ranks, case):
    for layer in (rank[case] for rank in ranks):
        assert (layer["precision"], layer["chunk"], layer["moved by"]) == SERVED[case]
        assert layer["error"] < BOUNDS[layer["precision"]]
        assert not layer["fault"]


@pytest.mark.parametrize(
    ("case", "launch"),
    [
        ("dp4", Launch(data_parallel=4)),
        ("dp2 tp2", Launch(2, data_parallel=2)),
        ("dp4 ep", Launch(1, True, data_parallel=4)),
        ("dp2 tp2 ep sp", Launch(2, True, data_parallel=2)),
    ],
)
def test_the_plan_command_assumes_the_share_that_a_rank_gets(ranks, case, launch):
    whole = ExpertLayers(8, 160, 128, 3, trained_with_fp8=True, pads_shards=False, biased=True)
    (own,) = shards(whole, DEFAULTS.expert_ranks(launch), launch.expert_parallel)
    gather = DEFAULTS.limits(launch, "mxfp4", False).gather
    assert {rank[case]["share"] for rank in ranks} == {(own.experts, own.intermediate, gather)}


@pytest.mark.parametrize("case", ["dp2 tp2 wide", "dp4 ep wide"])
def test_scales_too_wide_for_fp8_in_one_engine_move_every_engine_to_bf16(ranks, case):
    assert {rank[case]["precision"] for rank in ranks} == {"bf16"}
    assert max(rank[case]["error"] for rank in ranks) < BOUNDS["bf16"]


@pytest.mark.parametrize("case", ["deepep_low_latency", "nixl_ep", "moonep", "expanded"])
def test_a_backend_that_arranges_rows_by_expert_is_refused(ranks, case):
    reason = "rows grouped by expert" if case == "expanded" else f"--all2all-backend {case}"
    assert all(rank[case].endswith(reason) for rank in ranks)


def test_experts_that_eplb_has_moved_and_copied_give_the_same_layer(ranks):
    for layer in (rank["eplb"] for rank in ranks):
        assert max(layer["before"], layer["after"]) < BOUNDS["fp8"] < layer["unmoved"]
        assert layer["map kept"]


def test_under_eplb_a_reload_and_a_sleep_that_needs_one_are_refused(ranks):
    for rank in ranks:
        assert all("under --enable-eplb" in rank["eplb"][case] for case in ("reload", "sleep"))


def check_a_b_a(cycle):
    assert cycle["error"] < BOUNDS[cycle["precision"]]
    assert (cycle["same bits"], cycle["same addresses"], cycle["fault"]) == (True, True, 0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("path", ["reload_weights", "transfer", "gpt-oss"])
def test_a_b_a_gives_the_bits_of_a_at_the_same_addresses(alone, path, mode):
    check_a_b_a(alone[path, mode])


def test_a_load_plan_serves_one_update_after_another(alone):
    check_a_b_a(alone["by plan"])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("setup", ["tp4", "ep4"])
def test_every_rank_reloads_its_share(ranks, setup, mode):
    for rank in ranks:
        check_a_b_a(rank[setup][mode])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("wide", "has run in fp8 since start-up"),
        ("no scales", "the up scales of 1 of its 8 experts, from expert 3"),
        ("no codes", "the down weights of 1 of its 8 experts, from expert 3"),
        ("no bias", "the gate biases of 1 of its 8 experts, from expert 3"),
    ],
)
def test_a_bad_update_is_refused_and_so_are_calls_until_a_good_one(alone, case, reason, mode):
    refused, call, mended = alone[case, mode]
    assert reason in refused
    assert (call, mended) == (refused, True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("case", "reason"), [("kernel format", "kernel format"), ("no update", "a second time")]
)
def test_a_write_around_the_conversion_is_refused_and_changes_nothing(alone, case, reason, mode):
    refused, *unchanged = alone[case, mode]
    assert reason in refused
    assert unchanged == [True, True]


@pytest.mark.parametrize("mode", MODES)
def test_a_call_during_an_update_is_refused(alone, mode):
    _, call, mended = alone["unfinished", mode]
    assert "the update has not finished" in call
    assert mended


def test_only_a_layerwise_update_may_leave_a_layer_out(alone):
    assert alone["no layer", "layerwise"] == (None, True, True)
    assert "8 of its 8 experts" in alone["no layer", "direct"][0]


@pytest.mark.parametrize("mode", MODES)
def test_after_a_sleep_at_level_2_a_layer_serves_once_it_is_reloaded(alone, mode):
    woken, reloaded = alone["sleep", mode]
    assert "discarded by a sleep" in woken
    assert reloaded


def test_experts_that_are_preserved_by_a_checkpoints_names_sleep_whole(alone):
    assert alone["preserved"] == (True, True)


def test_a_model_compiles_to_one_graph_which_outlasts_a_reload(alone):
    error, layers_in_each_graph = alone["compiled"]
    assert error < BOUNDS["fp8"]
    assert layers_in_each_graph == [2]


def test_each_micro_batch_has_its_own_scratch_from_the_start(alone):
    found = alone["micro-batches"]
    (first, size), (second, _) = found["reserved"]
    assert abs(first - second) >= size > 0
    assert found["used"] == [[each] * 2 for each in found["reserved"]]
    assert found["reported"] == 2 * size
    assert found["error"] < BOUNDS["fp8"]


def test_two_engines_in_a_process_share_no_scratch_ledger_or_report(alone):
    engines, last_report_stands = alone["engines"]
    for steps, (engine, limit) in enumerate(zip(engines, (5, 40), strict=True), 1):
        (model,) = engine["report"].models
        assert [(layer.tag, layer.name) for layer in model.converted] == [
            *enumerate(engine["names"])
        ]
        assert [plan.chunk for plan in model.plans] == [limit]
        assert engine["calls"] == [steps, steps, 0]
        assert engine["error"] < BOUNDS[model.converted[0].precision]
    assert engines[0]["scratch"].isdisjoint(engines[1]["scratch"])
    assert last_report_stands


def test_a_whole_engine_reloads_from_disk_beside_another_that_its_failure_spares(found):
    whole = found["whole"]
    assert whole["models"] == [1, 1]
    assert whole["a b a"] == [whole["expected"], whole["second"], whole["expected"]]
    assert whole["second"] != whole["expected"]
    assert all("never loaded or are NaN" in reason for reason in whole["refusals"])


@pytest.mark.gpu
def test_a_graph_captured_on_a_replays_b_and_then_the_bits_of_a(tmp_path):
    found = in_vllm("lives:on_a_gpu", tmp_path, "graphs", gpu=True)
    for mode in MODES:
        check_a_b_a(found[mode])
    refused, fault_before, fault_after_a_replay = found["refused"]
    assert "has run in fp8 since start-up" in refused
    assert (fault_before, fault_after_a_replay) == (0, NO_WEIGHTS)


@pytest.mark.gpu
def test_a_graph_outlasts_sleep_at_both_levels_in_vllms_allocator(tmp_path):
    found = in_vllm("lives:on_a_gpu", tmp_path, "sleep", gpu=True)
    assert found.pop("error") < BOUNDS["fp8"]
    assert "discarded by a sleep" in found.pop("closed")
    assert found == {"level 1": True, "dropped": True, "level 2": True, "fault": 0}


@pytest.mark.gpu
def test_two_micro_batches_or_two_engines_at_once_on_two_streams_keep_their_bits(tmp_path):
    for found in in_vllm("lives:on_a_gpu", tmp_path, "streams", gpu=True).values():
        assert found.pop("error") < BOUNDS["fp8"]
        assert found == {"same bits": True, "fault": False}
