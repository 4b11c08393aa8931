"""Whole models from checkpoints on disk, and what a server's life does to their weights."""

import pytest

from dsv41_moe.adapter.sglang.target import SGLANG
from tests.adapter import sources
from tests.adapter.apart import in_sglang
from tests.adapter.sglang.checkpoints import MODELS, without_other_models
from tests.adapter.sglang.test_layers import BOUNDS

pytestmark = pytest.mark.sglang

TARGETS = (
    "ranks:run_deepseek_block",
    "life:run_sleep",
    "models:run_models",
    "life:run_updates",
)


@pytest.fixture(scope="module", params=sources.SGLANG_CASES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def result(release, device, tmp_path_factory):
    options = {"gpu": device == "cuda", "source": sources.release_folder(release, SGLANG)}
    options |= without_other_models(options["source"])
    results = in_sglang("ranks:run_each", tmp_path_factory.mktemp("models"), TARGETS, **options)

    def of(target):
        value, traceback = results[target]
        assert traceback is None, traceback
        return value

    return of


def test_deepseeks_own_block_scales_once_and_adds_its_shared_expert(result):
    error, unharmed, fault = result("ranks:run_deepseek_block")
    assert error < BOUNDS["fp8"]
    assert (unharmed, fault) == (True, 0)


@pytest.mark.parametrize("model", MODELS)
def test_a_checkpoint_is_served_beside_the_others_through_its_models_own_code(result, model):
    errors, precision, known_by_names = result("models:run_models")[model]
    assert precision == ("fp8" if model.startswith("DeepSeek") else "bf16")
    assert max(errors) < BOUNDS[precision]
    assert known_by_names


@pytest.mark.parametrize("name", ["quark", "quark-a8", "quark-a4"])
def test_a_quark_checkpoint_is_refused_by_name(result, name):
    found = result("models:run_models")[name]
    assert found.startswith("layer model.layers.0.mlp.experts: ")
    assert "Quark's only on AMD GPUs" in found


@pytest.mark.parametrize("name", ["mxfp4", "online"])
def test_the_mxfp4_method_is_refused_by_name_at_a_models_first_dense_layer(result, name):
    found = result("models:run_models")[name]
    assert found.startswith("layer model.")
    assert "SGLang's mxfp4 method, online or not, has no " in found


def test_codes_that_a_loader_drops_are_refused_although_their_scales_came(result):
    assert "gate weights of 896 of its 896" in result("models:run_models")["misnamed"]


def test_kimi_leaves_the_sum_to_our_kernels_where_it_would_defer_it(result):
    assert result("models:run_models")["blackwell"] == (True, False)


@pytest.mark.parametrize("way", ["from_disk", "from_tensors", "from_distributed"])
@pytest.mark.parametrize(("model", "precision"), [("deepseek", "fp8"), ("qwen", "bf16")])
def test_weights_a_b_a_give_the_bits_of_a_at_the_same_addresses(result, model, precision, way):
    """On a GPU, the answers are the replays of one graph."""
    error_on_b, same_bits, same_addresses = result("life:run_updates")[model][way]
    assert error_on_b < BOUNDS[precision]
    assert (same_bits, same_addresses) == (True, True)


def test_an_update_with_no_experts_leaves_them_and_a_direct_one_is_turned_down(result):
    found = result("life:run_updates")["bad"]
    assert found["no experts"] == (None, True)
    assert "send no load_format" in found["direct"][0]
    assert found["direct"][1]


@pytest.mark.parametrize(
    ("case", "reason"),
    [("incomplete", "down scales of 1 of its 8"), ("around the loader", "over the converted ones")],
)
def test_a_bad_update_fails_and_the_layer_answers_nothing_until_a_good_one(
    result, release, case, reason
):
    found = result("life:run_updates")["bad"]
    told, met = found[case]
    assert reason in told
    assert told.startswith("stops") == release.startswith("0.")
    assert reason in met
    assert "the update has not finished" in found["unfinished"][1]
    assert found["mended"] == (None, True)


def test_a_bad_checkpoint_on_disk_is_rolled_back_or_else_stops_the_server(result, release):
    told, old_bits = result("life:run_updates")["bad"]["too wide"]
    assert "new scales are too far apart" in told
    assert told.startswith("stops") if release.startswith("0.") else old_bits


def test_after_the_memory_saver_a_layer_has_its_bits_once_its_weights_are_back(result):
    found = result("life:run_sleep")
    assert "discarded by a sleep" in found["meanwhile"]
    assert (found[True], found[False]) == (True, True)
