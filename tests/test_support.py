"""The table in docs/support.md, against the tests that it links to and against `check`."""

import json
import re
from pathlib import Path
from unittest import mock

import pytest

from tests.adapter import configs
from tests.adapter.cli.command import run_json
from tests.adapter.configs import QWEN3, quantized

DOCS = Path(__file__).parents[1] / "docs"
PAGE = (DOCS / "support.md").read_text()
ENGINES = ("vllm", "sglang")
LINKS = {
    label: (DOCS / path, test)
    for label, path, test in re.findall(r'^\[(.+)\]: (\S+) "(.+)"$', PAGE, re.MULTILINE)
}

GPT_OSS = configs.GPT_OSS | {"hidden_size": 2880, "intermediate_size": 2880, "experts_per_token": 4}
ONLINE = "--quantization=mxfp4"
SUBJECTS = {
    "DeepSeek V4.1": [configs.DEEPSEEK_V41],
    "DeepSeek V4 Flash and Pro": [configs.DEEPSEEK_V4_PRO],
    "gpt-oss": [GPT_OSS],
    "Kimi K3": [configs.KIMI_K3],
    "MiMo": [configs.MIMO],
    "MiniMax M3, from Quark": [quantized(configs.MINIMAX_M3, "quark-a4")],
    "Llama 4, Ergo": [quantized(QWEN3, "compressed-tensors") | {"model_type": "llama4"}],
    "`mxfp4`, in a model other than gpt-oss": [quantized(QWEN3, "mxfp4")],
    "compressed-tensors, weights only": [quantized(QWEN3, "compressed-tensors")],
    "compressed-tensors, FP8 activations": [quantized(QWEN3, "compressed-tensors-a8")],
    "compressed-tensors, MXFP4 activations": [quantized(QWEN3, "compressed-tensors-a4")],
    "INC (AutoRound)": [quantized(QWEN3, "inc")],
    "Quark, weights only": [quantized(QWEN3, "quark")],
    "Quark, static FP8 activations": [quantized(GPT_OSS, "quark-a8")],
    "Quark, MXFP4 activations": [quantized(QWEN3, "quark-a4")],
    "Online, from bf16": [QWEN3, ONLINE],
    "Online, from FP8": [quantized(QWEN3, "fp8"), ONLINE],
    "gpt-oss, online or from compressed-tensors": [GPT_OSS | {"quantization_config": None}, ONLINE],
    "Humming": [quantized(QWEN3, "humming")],
}
"""For each row of a model or a format, a config and the flags for `check`."""


def _rows():
    """By section and name, a cell for each engine. A section's heading is a row in bold."""
    table = re.search(r"^\| \| vLLM \| SGLang \|\n.*\n((\|.*\n)+)", PAGE, re.MULTILINE)
    for line in table[1].splitlines():
        name, *cells = (cell.strip() for cell in line.split("|")[1:-1])
        if name.startswith("**"):
            section = name.strip("*")
        else:
            yield section, name, dict(zip(ENGINES, cells, strict=True))


ROWS = list(_rows())
CHECKED = {name: cells for section, name, cells in ROWS if section in ("Models", "Formats")}


def _labels(cell):
    return re.findall(r"\]\[(.+?)\]", cell)


def _words(cell):
    return re.sub(r"\]\[.+?\]|\[", "", cell)


def test_each_cell_links_to_a_test_or_says_refused():
    assert {section for section, _, _ in ROWS} == {"Models", "Formats", "GPUs", "Modes"}
    cells = [(name, cell) for _, name, cells in ROWS for cell in cells.values()]
    assert [name for name, cell in cells if not (_labels(cell) or cell.startswith("Refused"))] == []
    assert {label for _, cell in cells for label in _labels(cell)} == set(LINKS)


@pytest.mark.parametrize("label", LINKS)
def test_a_linked_test_exists(label):
    path, test = LINKS[label]
    function, _, case = test.removesuffix("]").partition("[")
    assert f"\ndef {function}(" in path.read_text()
    beside = "".join(module.read_text() for module in path.parent.glob("*.py"))
    assert [word for word in case.split() if word not in beside] == []  # a name may be composed


def test_each_model_and_format_has_a_config():
    assert list(CHECKED) == list(SUBJECTS)


@pytest.mark.parametrize("engine_name", ENGINES)
@pytest.mark.parametrize("name", SUBJECTS)
def test_check_agrees_with_the_cell(name, engine_name, tmp_path):
    config, *flags = SUBJECTS[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with mock.patch("dsv41_moe.adapter.drift.target.find_spec", return_value=None):  # no engine
        checks = run_json("check", str(tmp_path), f"--engine={engine_name}", *flags)["checks"]
    (verdict,) = (check for check in checks if check["name"] == "model")
    said = _words(CHECKED[name][engine_name]).lower().split()[0].rstrip(",:")
    assert verdict["ok"] == (said != "refused"), verdict["detail"]
    if verdict["ok"]:
        assert f", {said}:" in verdict["detail"]
