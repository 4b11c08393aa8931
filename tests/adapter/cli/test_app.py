"""Exit status, output and refusals of the commands."""

from unittest import mock

import pytest

from dsv41_moe.adapter.bench.floor import Ceilings
from dsv41_moe.adapter.bench.race import Arm, Point, ShapeResult
from dsv41_moe.adapter.bench.run import BenchResult
from dsv41_moe.adapter.demo.run import DemoResult
from tests.adapter.cli.command import run, run_json


@pytest.mark.parametrize(
    ("arguments", "variables", "found"),
    [
        (["demo"], {"DSV41_MOE": "0"}, "DSV41_MOE turns the plugin off"),
        (["demo"], {"DSV41_MOE_PRECISION": "int4"}, "DSV41_MOE_PRECISION is 'int4'"),
        (["bench"], {"DSV41_MOE_BACKEND": "reference"}, "DSV41_MOE_BACKEND is reference"),
        (["bench", "--shape", "[v5]"], {}, "there is no shape '[v5]'"),
        (["bench", "--rows", "0"], {}, "the row count is 0"),
        (["bench", "--rows", "65537"], {}, "the row count is 65537"),
    ],
)
def test_a_refusal_is_a_message_and_status_1(arguments, variables, found):
    result = run(*arguments, **variables)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith(f"dsv41-moe refuses: {found}")
    assert run_json(*arguments, **variables) == {"ok": False, "error": result.stderr.strip()}


def test_the_benchmark_never_times_the_reference_backend():
    with mock.patch("torch.cuda.is_available", return_value=False):
        assert "this machine has no Hopper GPU" in run_json("bench")["error"]


@pytest.mark.parametrize(
    ("flags", "installed", "title"),
    [
        ([], [], "vLLM"),
        ([], ["sglang"], "SGLang"),
        ([], ["sglang", "vllm"], "vLLM"),
        (["--engine=SGLang"], ["vllm"], "SGLang"),
    ],
)
def test_the_engine_is_the_named_or_the_installed_one(flags, installed, title):
    with (
        mock.patch("dsv41_moe.adapter.cli.engines.find_spec", installed.__contains__),
        mock.patch("dsv41_moe.adapter.drift.target.find_spec", return_value=None),
    ):
        assert f"{title} is not installed" in run_json("demo", *flags)["error"]


@pytest.mark.parametrize("arguments", [["serve"], ["demo", "--engine", "x"], ["bench", "--rows=x"]])
def test_misuse_is_status_2(arguments):
    assert run(*arguments).exit_code == 2


def test_a_failed_demo_shows_the_models_text_as_text_and_is_status_1():
    failed = DemoResult(False, "vllm", "hopper", [1], [2], 2, 2, "summary", "a", "[bold]:smile:")
    with mock.patch("dsv41_moe.adapter.demo.run.run_demo", return_value=failed):
        result = run("demo")
    assert result.exit_code == 1
    assert "'[bold]:smile:'" in result.stdout
    assert "FAILED" in result.stdout


def test_the_benchmarks_table_has_time_ratio_floor_and_error():
    arms = {"ours": Arm(20.0, 0.046), "stock": Arm(30.0, 0.044)}
    point = Point(96, 10.0, 0.5, 1.5, arms, 0.1)
    shape = ShapeResult("v41-tp4", "fp8", "Peer", 1.004, Ceilings(1, 1, 1), [point])
    timed = BenchResult(True, "H100", {"vllm": "0.36.0"}, 1.5, [shape])
    with mock.patch("dsv41_moe.adapter.bench.run.run_bench", return_value=timed):
        lines = [line.split() for line in run("bench").stdout.splitlines()]
    assert ["96", "20.0", "30.0", "1.50x", "50%", "4.60%", "4.40%", "+0.1"] in lines
