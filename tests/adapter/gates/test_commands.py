"""`gate` and `diff` as a user calls them."""

import json

import pytest

from dsv41_moe.adapter.gates.tape import BUILT_IN, Tape, read_tape
from tests.adapter import configs, sources
from tests.adapter.cli.command import run, run_json
from tests.paths import python_path

# The sha256 of "5,6,7,8".
PINNED = {
    "format": 1,
    "tokens": [5, 6, 7, 8],
    "sha256": "91c38c12fdbcbdee421a34bb33566525fa21badb8c49644f2d957faf675d2a5d",
}
OLDEST = {"vllm": "0.35.0", "sglang": "0.5.23"}


@pytest.fixture
def tape(tmp_path):
    def write(content, encoding="utf-8"):
        (tmp_path / "tape.json").write_text(json.dumps(content), encoding)
        return tmp_path / "tape.json"

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_tape_of_format_1_and_a_bare_list_open_however_they_were_saved(tape, encoding):
    assert read_tape(tape(PINNED, encoding)) == Tape(**PINNED)
    assert read_tape(tape([5, 6], encoding)) == Tape(1, [5, 6])
    assert read_tape(None) == BUILT_IN


@pytest.mark.parametrize("command", ["gate", "diff"])
@pytest.mark.parametrize(
    ("content", "found"),
    [
        (PINNED | {"tokens": [5, 6, 7, 9]}, f"Required: {PINNED['sha256']}, which is pinned"),
        (PINNED | {"format": 2}, "format 2"),
        ({"format": 1, "tokens": [5, 6], "sha265": "0"}, "unknown field `sha265`"),
        ([5], "length >= 2"),
        ([5] * 1025, "length <= 1024"),
        ([5, -1], ">= 0"),
        ("a prompt", "2 to 1024 token ids"),
    ],
)
def test_a_changed_or_malformed_tape_is_refused_before_an_engine_starts(
    tape, command, content, found
):
    assert found in run_json(command, f"--tape={tape(content)}")["error"]


@pytest.mark.parametrize(
    ("arguments", "variables", "found"),
    [
        (("gate",), {"DSV41_MOE": "0"}, "turns the plugin off"),
        (("gate", "--engine-args=--a 'b"), {}, "No closing quotation"),
        (("gate", "/no/such/model"), {}, "/no/such/model"),
        (("gate", "--tp=3"), {}, "the demo's model does not split"),
        (("diff", "--against=stock"), {"DSV41_MOE_BACKEND": "reference"}, "kernels for a CPU"),
    ],
)
def test_what_cannot_be_run_is_refused_before_an_engine_starts(arguments, variables, found):
    assert found in run_json(*arguments, **variables)["error"]


def test_a_position_past_the_tape_is_refused(tape):
    assert "the tape has 4 tokens" in run_json("diff", f"--tape={tape(PINNED)}")["error"]


@pytest.mark.slow
def test_the_gate_passes_with_expert_parallelism_on_the_oldest_release(engine, tape):
    release = sources.release_folder(OLDEST[engine.name], engine.target)
    path = python_path(release)
    arguments = f"--engine={engine.name}", "--tp=2", "--ep", f"--tape={tape(PINNED)}"
    if engine.name == "vllm":  # which then keeps its metrics in another way
        arguments += ("--engine-args=--api-server-count 2",)
    result = run("gate", *arguments, DSV41_MOE_BACKEND="reference", PYTHONPATH=path)
    assert result.exit_code == 0, result.output
    receipt, _ = json.JSONDecoder().raw_decode(result.stdout.removeprefix("Receipt: "))
    assert OLDEST[engine.name] in receipt["engine"]
    assert receipt["calls"] == receipt["joins"] == [3 * 2] * 2
    assert (receipt["topology"]["expert_parallel"], receipt["topology"]["experts_per_rank"]) == (
        True,
        4,
    )
    assert result.stdout.count("fault     passed") == 6
    assert "- The tuned kernels and CUDA graphs: the reference backend ran." in result.stdout


def _failed_checks(precision, *arguments):
    answer = run_json("gate", *arguments)
    print(json.dumps(answer))
    receipt = answer["receipt"]
    assert receipt["calls"] == [128 * receipt["layers"]]
    assert receipt["topology"]["graph_steps"] >= 127
    assert receipt["topology"]["device"].startswith("NVIDIA")
    assert receipt["numeric_class"].startswith(f"{precision}, hopper")
    assert answer["checks"][-1]["name"] == "exit"
    return [check["detail"] for check in answer["checks"] if not check["ok"]]


@pytest.mark.gpu
def test_the_gate_passes_under_cuda_graphs(engine):
    assert _failed_checks("bf16", f"--engine={engine.name}") == []


@pytest.mark.gpu
@pytest.mark.vllm
def test_on_deepseek_the_gate_fails_only_the_engines_attention_which_does_not_repeat(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(configs.DEEPSEEK_V41))
    flags = "--engine-args=--load-format dummy --language-model-only"
    layer = "language_model.model.layers.0.ffn.experts"
    assert _failed_checks("fp8", str(tmp_path), "--engine=vllm", flags) == [
        f"two walks part at step 0 on rank 0, in the input of {layer}"
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("against", ["batch", "reference", "stock"])
def test_diff_on_the_tuned_kernels(engine, against):
    answer = run_json("diff", f"--engine={engine.name}", f"--against={against}")
    print(*answer.get("stages", ()), answer.get("first_divergent"), sep="\n")
    assert answer["ok"], answer
    assert answer["backend"] == "hopper"
    assert len(answer["stages"]) == 2 * (3 if against == "stock" else 9)
    assert max(stage["error"] for stage in answer["stages"]) < 0.05
