"""The Dockerfile, compose.yaml and the extras, against the pins, the settings and the manual."""

import re
import shlex
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from dsv41_moe.adapter.cli.engines import EngineName, default_address, driver
from dsv41_moe.adapter.drift.pin import built_in_pins
from dsv41_moe.adapter.settings import SWITCH, Settings
from tests.paths import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]

each_engine = pytest.mark.parametrize("name", EngineName)


def _pinned(name):
    return [pin.version for pin in built_in_pins(driver(name).target)]


@each_engine
def test_an_image_is_built_on_the_newest_pinned_release_and_checked(name):
    base, steps = re.search(rf"FROM \$\{{(\w+)\}} AS {name}\n((?:.+\n)+)", DOCKERFILE).groups()
    assert re.search(rf"^ARG {base}=\S+:v(.+)", DOCKERFILE, re.MULTILINE)[1] == _pinned(name)[-1]
    assert "--no-deps" in steps
    assert steps.endswith(f"&& dsv41-moe check --engine {name}\n")
    assert SERVICES[name]["build"]["target"] == name


@each_engine
def test_an_extra_spans_the_pinned_releases(name):
    (extra,) = PROJECT["project"]["optional-dependencies"][name]
    pinned = _pinned(name)
    assert Requirement(extra) == Requirement(f"{name}>={pinned[0]},<={pinned[-1]}")


def test_the_build_context_has_all_that_the_wheel_is_made_from():
    wheel = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]
    let_in = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    building = "pyproject.toml", "hatch_build.py", PROJECT["project"]["readme"]
    assert set(let_in) == {*wheel["only-include"], *wheel["force-include"], *building}


@each_engine
def test_a_service_takes_every_setting_from_the_shell_and_sets_none(name):
    ours = {key: value for key, value in SERVICES[name]["environment"].items() if SWITCH in key}
    assert ours == dict.fromkeys([SWITCH, *Settings().variables()])


@each_engine
def test_a_service_publishes_and_checks_its_engines_port(name):
    service, address = SERVICES[name], default_address(name)
    assert service["ports"] == [f"{address}:{address.partition(':')[2]}"]
    assert service["healthcheck"]["test"].endswith(f" http://{address}/health")


@each_engine
def test_a_service_keeps_tritons_cache_on_a_volume(name):
    mounts = tuple(volume.partition(":")[2] + "/" for volume in SERVICES[name]["volumes"])
    assert SERVICES[name]["environment"]["TRITON_CACHE_DIR"].startswith(mounts)


def test_the_manuals_run_line_is_the_service_of_vllm():
    page = (ROOT / "docs/install.md").read_text().replace("\\\n", "")
    service, health = SERVICES["vllm"], SERVICES["vllm"]["healthcheck"]
    assert set(shlex.split(re.search(r"^docker run .*", page, re.MULTILINE)[0])) >= {
        *service["ports"],
        *service["volumes"],
        f"TRITON_CACHE_DIR={service['environment']['TRITON_CACHE_DIR']}",
        f"--health-cmd={health['test']}",
        f"--health-start-period={health['start_period']}",
        f"--health-timeout={health['timeout']}",
    }
