"""Exit status, output and refusals of the commands."""

import json
from importlib.metadata import version
from unittest import mock

import pytest

from dsv41_moe.adapter.demo.run import DemoResult
from tests.adapter import configs
from tests.adapter.bench import results
from tests.adapter.cli.command import run, run_json


@pytest.mark.parametrize(
    ("arguments", "variables", "found"),
    [
        (["demo"], {"DSV41_MOE": "0"}, "DSV41_MOE turns the plugin off"),
        (["demo"], {"DSV41_MOE_PRECISION": "int4"}, "DSV41_MOE_PRECISION is 'int4'"),
        (["bench"], {"DSV41_MOE_BACKEND": "reference"}, "DSV41_MOE_BACKEND is reference"),
        (["bench", "--shape", "[v5]"], {}, "there is no shape '[v5]'"),
        (["bench", "--shape", "4x64x64@k5"], {}, "the shape 4x64x64@k5 has a top-k of 5"),
        (["bench", "--shape", "4x64x64@k1/ep5"], {}, "the shape 4x64x64@k1/ep5 has a count of"),
        (["bench", "--shape", "99999x64x64@k1/ep999"], {}, "the expert count is 99999"),
        (["bench", "--shape", "4x64x48@k1"], {}, "the intermediate size is 48"),
        (["bench", "--routing", "even"], {}, "there is no routing 'even'"),
        (["bench", "--engine=sglang", "--peer=humming"], {}, "there is no peer 'humming'"),
        (["bench", "/no/such/model"], {}, "/no/such/model cannot be read"),
        (["bench", "--out=/no/such/a.json"], {}, "/no/such is not a folder that can be written"),
        (["bench", "--out=."], {}, ". exists, and is not a result"),
        (["tune"], {}, "there is nothing to tune"),
        (["tune", "--shape", "v5"], {}, "there is no shape 'v5'"),
        (["tune", "--shape=oss120"], {"DSV41_MOE_BACKEND": "reference"}, "DSV41_MOE_BACKEND is"),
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
        assert "this machine has no GPU that" in run_json("bench")["error"]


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


@pytest.mark.parametrize(
    "arguments",
    [
        ["serve"],
        ["demo", "--engine", "x"],
        ["bench", "--rows=x"],
        ["bench", "--requests=4"],
        ["bench", "model", "--plans"],
        ["tune", "--shape=oss120", "--ep"],
        ["check", "--tp=2"],
        ["pin", "--out=pin.json", "--tp=3"],
        ["plan"],
        ["--nope"],
    ],
)
def test_misuse_is_status_2_and_still_one_object(arguments):
    plain, as_json = run(*arguments), run(*arguments, "--json")
    assert (plain.exit_code, as_json.exit_code, plain.stdout) == (2, 2, "")
    answer = json.loads(as_json.stdout)
    assert answer["ok"] is False
    assert answer["error"] in plain.stderr


def test_the_version_is_the_packages():
    assert run("--version").stdout == f"dsv41-moe {version('dsv41-moe')}\n"


def test_text_wraps_between_words_in_a_terminal_and_is_one_line_in_a_pipe():
    variables = {"DSV41_MOE_LADER": "1", "COLUMNS": "80"}
    assert max(map(len, run("check", **variables).stdout.splitlines())) > 80
    lines = run("check", FORCE_COLOR="1", **variables).stdout.splitlines()
    assert max(map(len, lines)) <= 80
    assert all(line.startswith(" " * 18) for line in lines[1:-1])


def test_a_failed_demo_shows_the_models_text_as_text_and_is_status_1():
    failed = DemoResult(False, "vllm", "hopper", [1], [2], 2, 2, "summary", "a", "[bold]:smile:")
    with mock.patch("dsv41_moe.adapter.demo.run.run_demo", return_value=failed):
        result = run("demo")
    assert result.exit_code == 1
    assert "'[bold]:smile:'" in result.stdout
    assert "FAILED" in result.stdout


def test_the_benchmarks_tables_have_every_figure_and_say_what_did_not_load():
    with mock.patch("dsv41_moe.adapter.bench.run.run_bench", return_value=[results.LAYERS]):
        shown = run("bench").stdout
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    assert "skewed 96 20.0 30.0 25.0 1.50x 1.25x 50% t16 t16 t32 1.04x" in lines
    assert "skewed 96 4.60% 4.40% 4.50% 55 210 190 +0.1" in lines
    assert "marlin is unavailable: RuntimeError: no kernel image" in lines


def test_a_benchmark_that_is_cut_short_leaves_its_last_result(tmp_path):
    def interrupted(*_):
        yield results.LAYERS
        raise KeyboardInterrupt

    with mock.patch("dsv41_moe.adapter.bench.run.run_bench", interrupted):
        assert run("bench", f"--out={tmp_path / 'a.json'}").exit_code != 0
    assert json.loads((tmp_path / "a.json").read_text())["mean_ratio"] == 1.5


def test_a_models_table_has_each_step(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(configs.SMALL_GPT_OSS | {"num_experts_per_tok": 4})
    )
    with mock.patch("dsv41_moe.adapter.bench.model.run_model", return_value=[results.MODEL]) as ran:
        shown = run(
            "bench", str(tmp_path), "--requests=3", "--engine-args=-cc.mode=0 --seed 1"
        ).stdout
    assert (ran.call_args.args[2], ran.call_args.args[3].requests) == (
        ["-cc.mode=0", "--seed", "1"],
        [3],
    )
    assert "prefill 2 8000 60.00 90.00 1.50x 50.00 80.00" in [
        " ".join(line.split()) for line in shown.splitlines()
    ]
    refused = run_json("bench", str(tmp_path), "--engine=sglang")
    assert "Required: vLLM, to time a whole model" in refused["error"]
