"""`dsv41-moe pin` on copies of vLLM that no built-in pin covers."""

from unittest import mock

import pytest

from dsv41_moe.adapter.drift.pin import read_pin
from tests.adapter import sources
from tests.adapter.cli.command import failures, run_json

pytestmark = pytest.mark.vllm


def test_a_nightly_that_behaves_gets_a_pin_which_then_holds_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(sources.edited_vllm(tmp_path, sources.NIGHTLY, sources.HARMLESS))
    out = tmp_path / "nightly.json"
    assert list(failures("check")) == ["pin"]
    result = run_json("pin", f"--out={out}", DSV41_MOE_PIN=str(out))
    assert result["ok"], result
    (difference,) = result["differences"]
    assert difference.endswith("RoutedExperts._get_quant_method has changed")
    places = {(p["rank"], p["expert_parallel"]) for p in result["probes"] if p["ranks"] == 2}
    assert places == {(0, False), (1, False), (0, True), (1, True)}
    assert failures("check", DSV41_MOE_PIN=str(out)) == {}

    later = tmp_path / "later"
    monkeypatch.syspath_prepend(sources.edited_vllm(later, sources.SWAPPED))
    assert sources.LOAD_W13 in failures("check", DSV41_MOE_PIN=str(out))["drift"]


GPT_OSS_SWAPPED = (
    "model_executor/models/gpt_oss.py",
    "narrow_weight = weight[:, 2 * tp_rank_start : 2 * tp_rank_end, ...]",
    "narrow_weight = weight[:, 2 * tp_rank_start : 2 * tp_rank_end, ...].flip(1)",
)


@pytest.mark.parametrize(
    ("edit", "found"),
    [
        (sources.SWAPPED, ["12 of", "plain, tensor-parallel rank 0", "swapping gate and up"]),
        (GPT_OSS_SWAPPED, ["2 of", "gpt-oss, tensor-parallel rank 0"]),
    ],
    ids=["gate and up", "a model's own shards"],
)
def test_a_loader_that_misplaces_weights_gets_no_pin(tmp_path, monkeypatch, edit, found):
    monkeypatch.syspath_prepend(sources.edited_vllm(tmp_path, edit))
    with mock.patch("dsv41_moe.adapter.preflight.pin.has_kernels", return_value=False):
        error = run_json("pin", f"--out={tmp_path}/pin.json")["error"]
    assert [phrase for phrase in found if phrase not in error] == [], error
    assert [path.name for path in tmp_path.iterdir()] == ["vllm"]


@pytest.mark.parametrize("name", ["config.json", "missing/pin.json", "."])
def test_an_output_that_would_lose_something_is_refused_at_once(tmp_path, name):
    (tmp_path / "config.json").write_text("{}")
    assert "choose another --out" in run_json("pin", f"--out={tmp_path / name}")["error"]
    assert (tmp_path / "config.json").read_text() == "{}"


def test_a_new_triton_is_not_pinned_without_a_gpu_to_try_it_on(tmp_path):
    with (
        mock.patch("triton.__version__", "4.0.0"),
        mock.patch("dsv41_moe.adapter.preflight.pin.has_kernels", return_value=False),
    ):
        assert "Triton is 4.0.0" in run_json("pin", f"--out={tmp_path}/pin.json")["error"]


@pytest.mark.gpu
def test_a_new_triton_is_pinned_once_the_kernels_have_passed_on_it(tmp_path):
    import triton

    with mock.patch("dsv41_moe.adapter.drift.pin.Pin.allows_triton", return_value=False):
        result = run_json("pin", f"--out={tmp_path}/pin.json")
    print(result)
    assert len([probe for probe in result["probes"] if probe["device"] == "cuda"]) == 4
    assert read_pin(tmp_path / "pin.json").triton == f"=={triton.__version__}"
