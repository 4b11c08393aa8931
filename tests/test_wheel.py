"""What an operator installs."""

from importlib.metadata import distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    from hatchling.builders.wheel import WheelBuilder

    folder = tmp_path_factory.mktemp("dist")
    (path,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    (distribution,) = distributions(path=[path])
    return distribution


def test_the_wheel_has_every_module_and_nothing_else(wheel):
    sources = [path for top in ("adapter", "kernels") for path in (ROOT / top).rglob("*.py")]
    shipped = {str(path) for path in wheel.files if ".dist-info" not in str(path)}
    assert shipped == {f"dsv41_moe/{path.relative_to(ROOT)}" for path in sources}


def test_vllm_and_the_shell_find_their_entry_points(wheel):
    found = {(entry.group, entry.name) for entry in wheel.entry_points}
    assert found == {("vllm.general_plugins", "dsv41_moe"), ("console_scripts", "dsv41-moe")}


def test_installing_into_a_serving_image_pins_nothing(wheel):
    required = [line for line in wheel.requires if "extra ==" not in line]
    assert required
    assert not [line for line in required if "==" in line or "<" in line or "vllm" in line]
