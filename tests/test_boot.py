"""The start-up hook, in Pythons of its own, with an empty package in vLLM's place."""

import os
import subprocess
import sys

import pytest

from tests.paths import ROOT

HOOK = ROOT / "sitecustomize"


@pytest.fixture
def python(tmp_path):
    """Runs code after the .pth file has run twice, and with the given text as our plugin."""

    def run(code, plugin="def watch(): print('watching')", **variables):
        for name, text in (
            ("vllm/__init__", "ready = 1"),
            ("dsv41_moe/adapter/vllm/plugin", plugin),
        ):
            path = tmp_path / f"{name}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        (tmp_path / "dsv41_moe/adapter/__init__.py").touch()
        start = "import site, sys; before, finders = set(sys.modules), len(sys.meta_path); "
        start += f"site.addsitedir({str(HOOK)!r}); " * 2
        command = [sys.executable, "-S", "-B", "-c", start + code]
        environment = os.environ | {"PYTHONPATH": str(tmp_path)} | variables
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


def test_it_imports_nothing_and_adds_one_finder(python):
    code = "print(*(name for name in set(sys.modules) - before if 'encodings' not in name)); "
    code += (
        "import _dsv41_moe_boot as boot; print(len(sys.meta_path) - finders, boot.is_installed())"
    )
    assert python(code).stdout == "\n1 True\n"


def test_looking_for_the_engine_does_nothing_and_importing_it_starts_the_watch(python):
    code = "import importlib.util as u; u.find_spec('vllm'); print('found'); "
    assert python(code + "import vllm; print(vllm.ready)").stdout == "found\nwatching\n1\n"


def test_an_engine_that_is_not_installed_is_an_ordinary_import_error(python):
    code = "import os; sys.path.remove(os.environ['PYTHONPATH']); import vllm"
    assert python(code).stderr.endswith("No module named 'vllm'\n")


@pytest.mark.parametrize("plugin", ["import gone", "def watch(:", "def watch(): import gone"])
def test_a_broken_plugin_stops_even_a_caller_that_allows_for_a_missing_engine(python, plugin):
    code = "import contextlib\nwith contextlib.suppress(ImportError): import vllm"
    result = python(code, plugin)
    assert result.returncode == 1
    assert "its plugin for vllm failed to import" in result.stderr
    assert "DSV41_MOE=0" in result.stderr
    assert python(code, plugin, DSV41_MOE=" 'Off' # for now").returncode == 0
