"""Two real ranks of whole models, over Gloo, against float64."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from dsv41_moe.adapter.sglang.target import SGLANG
from tests.adapter.apart import in_sglang
from tests.adapter.sglang.checkpoints import without_other_models
from tests.adapter.sglang.test_layers import BOUNDS

pytestmark = pytest.mark.sglang


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run = partial(in_sglang, "parallel:run", folder, **without_other_models(SGLANG.folder().parent))
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(run, (0, 1)))


def test_scales_too_wide_for_fp8_on_one_rank_move_all_ranks_to_bf16(ranks):
    assert [rank["precision"] for rank in ranks] == ["bf16", "bf16"]


@pytest.mark.parametrize("split", ["tensor-parallel experts", "expert-parallel experts"])
def test_data_parallel_attention_gets_each_rank_its_own_rows_padded_or_not(ranks, split):
    for errors in (rank[split] for rank in ranks):
        assert [error < BOUNDS["fp8"] for error in errors] == [True, True]


@pytest.mark.parametrize(
    ("model", "precisions"), [("deepseek", ["fp8", "bf16"]), ("compressed-tensors", ["bf16"])]
)
def test_load_balancing_moves_converted_experts_and_a_reload_follows_them(ranks, model, precisions):
    for layers in (rank[model] for rank in ranks):
        assert [precision for precision, _ in layers] == precisions
        assert all(error < BOUNDS[precision] for precision, errors in layers for error in errors)


def test_deepeps_normal_dispatcher_is_served_with_an_idle_rank_too(ranks):
    first, second = (rank["all-to-all"] for rank in ranks)
    assert first["class"] == "DeepEPMoE"
    assert max(first["error"], second["error"], second["idle"]) < BOUNDS["fp8"]
    assert first["idle"] == 0


def test_two_overlapped_batches_have_the_bits_that_they_have_alone(ranks):
    assert [rank["all-to-all"]["overlapped"] for rank in ranks] == [True, True]


def test_a_rank_that_turns_down_what_another_took_does_not_answer(ranks):
    assert [rank["turned down"] for rank in ranks] == [(True, [True, True]), (False, [True, False])]
