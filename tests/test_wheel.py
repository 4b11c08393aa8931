"""What an operator installs."""

import json
import os
import subprocess
import sys
from importlib.metadata import distributions
from shutil import unpack_archive

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

from dsv41_moe.adapter.drift.build import kernels_fingerprint, verify_kernels
from tests.paths import ROOT

RECORD = "dsv41_moe/adapter/drift/build.json"


def build(builder, root, folder):
    (path,) = builder(str(root)).build(directory=str(folder), versions=["standard"])
    return path


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    return build(WheelBuilder, ROOT, tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="module")
def wheel(wheel_path):
    (distribution,) = distributions(path=[wheel_path])
    return distribution


def test_the_wheel_has_every_module_the_pins_and_the_hook_and_nothing_else(wheel):
    patterns = ("adapter/**/*.py", "kernels/**/*.py", "adapter/**/*.json")
    sources = {f"dsv41_moe/{p.relative_to(ROOT)}" for each in patterns for p in ROOT.glob(each)}
    shipped = {str(path) for path in wheel.files if ".dist-info" not in str(path)}
    others = {RECORD, "dsv41_moe/py.typed", "dsv41_moe.pth", "_dsv41_moe_boot.py"}
    assert shipped == sources | others


def test_the_wheel_records_its_commit_and_kernels_also_by_way_of_an_sdist(wheel, tmp_path):
    record = json.loads(wheel.locate_file(RECORD).read_text())
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    assert (record["commit"] or "").removesuffix("-dirty") == head.stdout.strip()
    assert record["kernels"] == kernels_fingerprint()
    unpack_archive(build(SdistBuilder, ROOT, tmp_path), tmp_path / "sdist")
    (source,) = (tmp_path / "sdist").iterdir()
    (rebuilt,) = distributions(path=[build(WheelBuilder, source, tmp_path)])
    assert set(map(str, rebuilt.files)) == set(map(str, wheel.files))
    assert json.loads(rebuilt.locate_file(RECORD).read_text()) == record


def test_a_checkout_says_that_it_is_one():
    assert "editable checkout" in verify_kernels()


@pytest.mark.parametrize(
    ("name", "addition", "found"),
    [
        ("dsv41_moe/kernels/moe/layout.py", "# a comment", "as built from"),
        ("dsv41_moe/kernels/moe/layout.py", "SLICE_BYTES = 1", "refuses: the kernels in"),
        ("dsv41_moe/kernels/moe/extra.py", "", "refuses: the kernels in"),
        ("dsv41_moe/kernels/moe/pipeline/gemm.py", "def (", "refuses: its kernels cannot be read"),
        (RECORD, None, "build.json cannot be read"),
    ],
)
def test_an_installed_copy_that_differs_from_the_wheel_is_refused(
    wheel_path, tmp_path, name, addition, found
):
    unpack_archive(wheel_path, tmp_path, "zip")
    if addition is None:
        (tmp_path / name).unlink()
    else:
        with (tmp_path / name).open("a") as file:
            file.write(addition)
    code = "from dsv41_moe.adapter.drift.build import verify_kernels; print(verify_kernels())"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert found in result.stdout + result.stderr
    assert (result.returncode == 0) == (found == "as built from")


def test_the_engines_and_the_shell_find_their_entry_points(wheel):
    found = {(entry.group, entry.name) for entry in wheel.entry_points}
    assert found == {
        ("vllm.general_plugins", "dsv41_moe"),
        ("sglang.srt.plugins", "dsv41_moe"),
        ("console_scripts", "dsv41-moe"),
    }


def test_installing_into_a_serving_image_pins_nothing(wheel):
    required = [line for line in wheel.requires if "extra ==" not in line]
    assert required
    assert not [
        line
        for line in required
        if "==" in line or "<" in line or "vllm" in line or "sglang" in line
    ]
