"""`check`, `pin` and `demo` where SGLang is the engine."""

import pytest

from dsv41_moe.adapter.drift.pin import built_in_pins, pin_of
from dsv41_moe.adapter.drift.target import Installed
from dsv41_moe.adapter.sglang.target import SGLANG
from tests.adapter import sources
from tests.adapter.cli.command import failures, run_json

pytestmark = pytest.mark.sglang

ENGINE = "--engine=sglang"
NIGHTLY = ("_version.py", "'1.0.2'", "'1.0.3.dev7+gabcdef012'")
NEW_IN_1_0_2 = {
    "get_local_expert_weights",
    "StagedDispatcher",
    "_process_dummy_weights",
    "try_flash_rebalance",
    "_expand_components",
}


@pytest.mark.parametrize("pin", built_in_pins(SGLANG), ids=sources.SGLANG_RELEASES)
def test_a_built_in_pin_is_that_of_its_release_and_has_every_symbol(pin, monkeypatch):
    monkeypatch.syspath_prepend(sources.release_folder(pin.version, SGLANG))
    assert pin_of(Installed(SGLANG), pin.triton) == pin
    absent = {name.rpartition(".")[2] for name in SGLANG.dotted_names() if name not in pin.symbols}
    assert absent == (NEW_IN_1_0_2 if pin.version in ("0.5.23", "1.0.1") else set())
    assert failures("check", ENGINE) == {}


@pytest.mark.slow
def test_a_nightly_that_behaves_gets_a_pin_which_then_holds_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(sources.edited_sglang(tmp_path, NIGHTLY))
    assert list(failures("check", ENGINE)) == ["pin"]
    assert "our pins are for 0.5.23, 1.0.1, 1.0.2" in run_json("demo", ENGINE)["error"]
    result = run_json("pin", ENGINE, f"--out={tmp_path}/pin.json")
    assert result["ok"], result
    assert len([probe for probe in result["probes"] if probe["ranks"] == 2]) == 16
    assert failures("check", ENGINE, DSV41_MOE_PIN=result["path"]) == {}


@pytest.mark.slow
def test_a_loader_that_swaps_gate_and_up_gets_no_pin(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(sources.edited_sglang(tmp_path, sources.SGLANG_SWAPPED))
    assert "swapping gate and up" in run_json("pin", ENGINE, f"--out={tmp_path}/pin.json")["error"]
    assert not (tmp_path / "pin.json").exists()
