"""`dsv41-moe check` on the source of a real vLLM, as it is released and as it might drift."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from dsv41_moe.adapter.drift.pin import built_in_pins, pin_of
from dsv41_moe.adapter.drift.target import Installed
from dsv41_moe.adapter.files import write_json
from dsv41_moe.adapter.vllm.target import VLLM
from tests.adapter import sources
from tests.adapter.cli.command import failures, run_json

pytestmark = pytest.mark.vllm

MOE = "vllm.model_executor.layers.fused_moe"


@pytest.fixture
def edit(tmp_path, monkeypatch):
    return lambda *edits: monkeypatch.syspath_prepend(sources.edited_vllm(tmp_path, *edits))


@pytest.fixture
def pin_file(tmp_path):
    def write(**changes):
        path = tmp_path / "Pin.json"
        write_json(path, built_in_pins(VLLM)[-1])
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return path

    return write


@pytest.mark.parametrize("pin", built_in_pins(VLLM), ids=sources.RELEASES)
def test_a_built_in_pin_is_that_of_its_release_and_has_every_symbol(pin, monkeypatch):
    monkeypatch.syspath_prepend(sources.release_folder(pin.version))
    assert pin_of(Installed(VLLM), pin.triton) == pin
    assert set(VLLM.dotted_names()) <= set(pin.symbols)
    assert pin.commit
    assert failures("check") == {}


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (sources.SWAPPED, f"{sources.LOAD_W13} has changed"),
        (sources.RENAMED, f"{MOE}.routed_experts.RoutedExperts._get_quant_method is missing"),
        (
            ("model_executor/layers/fused_moe/runner/moe_runner.py", "topk_weights=", "weights="),
            f"{MOE}.runner.moe_runner.MoERunner._apply_quant_method has changed",
        ),
        (
            ("models/deepseek_v41/nvidia/model.py", 'up_proj_name="w3"', 'up_proj_name="w1"'),
            "deepseek_v41.nvidia.model.DeepseekV4Model.get_expert_mapping has changed",
        ),
        (
            (
                sources.EXPERTS,
                "    def _load_w2(",
                "    def __call__(self): ...\n    def _load_w2(",
            ),
            "RoutedExperts.__call__ is not in the pin",
        ),
        ((sources.EXPERTS, "class RoutedExperts", "class class"), "cannot be read"),
    ],
    ids=["loader", "hook", "runner", "shard order", "new method", "syntax error"],
)
def test_drift_is_refused_by_the_symbols_name(edit, change, found):
    edit(change)
    ((name, detail),) = failures("check").items()
    assert name == "drift"
    assert found in detail


def test_a_source_that_was_reformatted_and_stripped_of_comments_has_not_drifted(edit):
    text = (VLLM.folder() / sources.EXPERTS).read_text()
    plain = ast.unparse(ast.parse(text)).replace("Helper method to ensure", "Ensure")
    edit((sources.EXPERTS, text, plain), ("_version.py", "'0.36.0'", "'0.36.0+cu129'"))
    assert failures("check") == {}


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (sources.NIGHTLY, "vLLM is 0.36.1rc1.dev7+gabcdef012"),
        (("_version.py", "'g770", "'g123"), "vLLM is 0.36.0 (commit 123"),
    ],
)
def test_a_build_with_no_pin_is_refused_with_how_it_differs(edit, change, found):
    edit(change, sources.SWAPPED)
    checks = {check["name"]: check for check in run_json("check")["checks"]}
    assert checks["pin"]["detail"].startswith(found)
    assert checks["pin"]["detail"].endswith(f"{sources.LOAD_W13} has changed")
    assert "dsv41-moe pin --out" in checks["pin"]["remedy"]
    assert [checks[name]["status"] for name in ("pin", "drift")] == ["failed", "skipped"]


@pytest.mark.parametrize(
    ("changes", "name", "found"),
    [
        ({"version": "0.35.0"}, "pin", "pins vllm 0.35.0"),
        ({"engine": "sglang"}, "pin", "pins sglang"),
        ({"commit": "abc"}, "pin", "(commit abc)"),
        ({"format": 2}, "pin", "format 2"),
        ({"version": "new"}, "pin", "Invalid version"),
        ({"triton": "3.8"}, "pin", "Invalid specifier"),
        ({"triton": "<3"}, "triton", f"Triton is {triton.__version__}"),
        ({"symbols": {}}, "drift", "is not in the pin"),
    ],
)
def test_a_wrong_pin_is_refused_though_a_built_in_one_would_do(pin_file, changes, name, found):
    failed = failures("check", DSV41_MOE_PIN=str(pin_file(**changes)))
    assert list(failed) == [name]
    assert found in failed[name]


def test_one_wrong_fingerprint_in_a_pin_is_named(pin_file):
    symbols = built_in_pins(VLLM)[-1].symbols | {sources.LOAD_W13: "0" * 16}
    failed = failures("check", DSV41_MOE_PIN=str(pin_file(symbols=symbols)))
    assert failed["drift"].endswith(f"its pin: {sources.LOAD_W13} has changed")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_pin_as_windows_saves_it(pin_file, encoding):
    path = pin_file()
    path.write_text(path.read_text() + "\n", encoding, newline="\r\n")
    assert failures("check", DSV41_MOE_PIN=f'"{path}"\r') == {}


@pytest.mark.parametrize(
    ("plugins", "allowed"),
    [("dsv41_moe", True), ('"lora, dsv41-moe"', True), ("", False), ("dsv41_moe_extra", False)],
)
def test_the_list_of_plugins(plugins, allowed):
    assert list(failures("check", VLLM_PLUGINS=plugins)) == ([] if allowed else ["plugins"])


@pytest.mark.parametrize("version", ["3.9.0"])
def test_the_kernels_compile_on_each_other_triton_that_is_pinned(version):
    assert all(pin.allows_triton(version) for pin in built_in_pins(VLLM))
    code = "from tests.kernels.offline import *; from dsv41_moe.kernels.plans import Geometry; "
    code += "kernels, late = compile_all(Geometry(12, 320, 288, 3, 'fp8'), True, ['t1a', 't16']); "
    code += "kernels += compile_mma(80, [('bf16', 't8a')]); "
    code += "print(triton.__version__, len(kernels) > 14, late)"
    environment = os.environ | {"PYTHONPATH": str(sources.set_apart("triton", version))}
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[3], env=environment, text=True
    )
    assert output == f"{version} True []\n"
