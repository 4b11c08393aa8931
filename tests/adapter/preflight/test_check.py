"""The checks that are not about pins."""

import json
from unittest import mock

import pytest

from dsv41_moe.kernels.moe import devices
from tests.adapter import configs
from tests.adapter.cli.command import failures, run, run_json


def statuses(**variables):
    return {check["name"]: check["status"] for check in run_json("check", **variables)["checks"]}


@pytest.mark.parametrize("variable", ["DSV41_MOE", "DSV41_MOE_LADDER", "DSV41_MOE_LADER"])
def test_a_bad_setting_fails(variable):
    assert failures("check", **{variable: "[bold]"})["settings"].startswith(variable)
    assert "Remedy: " in run("check", **{variable: "[bold]"}).stdout


def test_with_the_plugin_off_nothing_is_checked_and_the_report_says_so():
    assert statuses(DSV41_MOE="off", DSV41_MOE_PIN="/missing") == {"settings": "warning"}


def test_a_missing_engine_fails():
    with mock.patch("dsv41_moe.adapter.drift.target.find_spec", return_value=None):
        assert failures("check") == {"pin": "vLLM is not installed"}


@pytest.mark.parametrize(
    ("capabilities", "status"),
    [([], "skipped"), ([(9, 0), (9, 0)], "passed"), ([(9, 0), (8, 0)], "failed")],
)
def test_no_gpu_is_needed_and_a_wrong_one_fails(capabilities, status):
    gpus = [mock.Mock(major=a, minor=b, multi_processor_count=132) for a, b in capabilities]
    with (
        mock.patch.multiple(
            "torch.cuda",
            device_count=lambda: len(capabilities),
            is_available=lambda: True,
            get_device_name=str,
            get_device_properties=lambda device: gpus[device.index],
        ),
        mock.patch.object(devices, "gpu_of", devices.gpu_of.__wrapped__),
    ):
        assert statuses()["gpu"] == status


def test_a_config_that_can_be_planned_and_not_loaded_fails_before_an_engine_starts(tmp_path):
    config = configs.SMALL_GPT_OSS | {"num_experts_per_tok": 4}
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-16")
    (planned,) = run_json("plan", str(tmp_path), "--engine=vllm", "--dp=2", "--ep")["geometries"]
    assert planned["experts"] == config["num_local_experts"] // 2
    assert failures("check", str(tmp_path))["model"] in run_json("gate", str(tmp_path))["error"]
