"""Interrupts, closed pipes, progress, and what a command imports."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from subprocess import PIPE
from unittest import mock

import pytest

from dsv41_moe.adapter.cli import progress
from dsv41_moe.adapter.cli.app import app
from dsv41_moe.adapter.gates.drill import comes_true
from tests.adapter import configs
from tests.adapter.cli.command import run, run_json
from tests.paths import ROOT, python_path

MAIN = "from dsv41_moe.adapter.cli.app import app; app()"


@pytest.fixture
def lingering(tmp_path):
    """A command at work, and a way to list what it has made."""
    report = tmp_path / "report"
    (temporary := tmp_path / "temporary").mkdir()
    arguments = "tests.adapter.cli.lingering", "linger", report, "--json"
    with subprocess.Popen(
        ["env", "--default-signal", sys.executable, "-m", *arguments],
        env=os.environ | {"TMPDIR": str(temporary), "PYTHONPATH": python_path(behind=ROOT)},
        stdout=PIPE,
        stderr=PIPE,
        text=True,
        process_group=0,
    ) as command:
        assert comes_true(report.exists)
        paths = list(map(Path, json.loads(report.read_text())))
        assert all(map(Path.exists, paths))
        yield command, lambda: [*filter(Path.exists, paths), *temporary.iterdir()]
        command.kill()


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (os.killpg, signal.SIGINT),
        (os.kill, signal.SIGINT),
        (os.kill, signal.SIGTERM),
        (os.killpg, signal.SIGHUP),
    ],
)
def test_an_interrupt_leaves_nothing_by_the_time_that_the_command_exits(lingering, send, number):
    command, remains = lingering
    send(command.pid, number)
    assert command.wait(30) == 128 + number
    assert remains() == []
    message = f"dsv41-moe was stopped by {number.name}."
    assert json.load(command.stdout) == {"ok": False, "error": message}
    assert command.stderr.read() == message + "\n"


def test_a_command_that_is_killed_is_cleared_up_after(lingering):
    command, remains = lingering
    os.killpg(command.pid, signal.SIGKILL)
    assert command.stderr.read() == ""  # which ends with the last of its wardens
    assert remains() == []


def test_an_interrupt_that_an_import_turns_into_another_error_is_still_one():
    def interrupted(_):
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            signal.raise_signal(signal.SIGTERM)  # as `timeout` sends it twice
            raise ImportError from None

    with mock.patch("dsv41_moe.adapter.status.scrape.run_status", interrupted):
        assert run("status").exit_code == 143
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_full_disk_is_a_message():
    full = OSError(28, "No space left on device")
    with mock.patch("dsv41_moe.adapter.demo.run.run_demo", side_effect=full):
        assert "No space left" in run_json("demo")["error"]


def test_a_closed_pipe_ends_a_command_in_silence():
    reader, writer = os.pipe()
    os.close(reader)
    ended = subprocess.run([sys.executable, "-c", MAIN, "--version"], stdout=writer, stderr=PIPE)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (1, b"")


def test_a_long_step_is_not_silent(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.001)
    with mock.patch("typer.echo") as echo, progress.progress_lines() as announce:
        announce("Loading")
        said = echo.call_count
        for _ in range(3000):
            time.sleep(0.01 * (echo.call_count == said))
    assert echo.call_args.args[0].endswith(" s so far")


def _imported(*commands):
    code = f"""
import sys
from dsv41_moe.adapter.cli.app import app
for arguments in {commands!r}:
    app(arguments, standalone_mode=False)
print(*sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    return {name.partition(".")[0] for name in output.splitlines()[-1].split()}


def test_help_imports_nothing_that_is_slow():
    helps = ([each.callback.__name__, "--help"] for each in app.registered_commands)
    slow = {"torch", "triton", "numpy", "rich", "pydantic", "huggingface_hub", "prometheus_client"}
    assert _imported(["--help"], ["--version"], *helps) & slow == set()


def test_plan_and_status_import_no_torch(tmp_path):
    config = configs.SMALL_GPT_OSS | {"num_experts_per_tok": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    imported = _imported(["plan", str(tmp_path)], ["status", "ftp://"])
    assert {"rich", "prometheus_client"} <= imported
    assert imported & {"torch", "triton", "numpy", "huggingface_hub"} == set()
