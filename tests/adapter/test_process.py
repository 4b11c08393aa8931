import os
import tempfile
import time
from functools import partial
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import pytest

from dsv41_moe.adapter.process import ProcessFailed, python, run_apart, run_together
from dsv41_moe.adapter.settings import enabled
from dsv41_moe.kernels.refusal import Refusal


@pytest.fixture
def logs(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: list(tmp_path.glob("dsv41-moe-*.log"))


def noisy_getenv(name):
    print("noise", flush=True)
    return os.environ[name]


def die():
    print("last words", flush=True)
    os._exit(3)


def test_the_environment_and_the_output_stay_in_the_other_process(logs, capfd):
    assert run_apart({"ONLY_THERE": "yes"}, noisy_getenv, "ONLY_THERE") == "yes"
    assert "ONLY_THERE" not in os.environ
    assert capfd.readouterr().out == ""
    assert not logs()


def test_a_refusal_arrives_whole(logs):
    with pytest.raises(Refusal) as caught:
        run_apart({}, enabled, {"DSV41_MOE": "2"})
    assert (caught.value.found, caught.value.required) == ("DSV41_MOE is '2'", "1 or 0")
    assert not logs()


@pytest.mark.parametrize(
    ("call", "logged"), [((noisy_getenv, "NOT_SET"), "KeyError: 'NOT_SET'"), ((die,), "last words")]
)
def test_a_failure_names_the_log_that_explains_it(logs, call, logged):
    with pytest.raises(ProcessFailed) as caught:
        run_apart({}, *call)
    (log,) = logs()
    assert str(log) in str(caught.value)
    assert logged in log.read_text()


def test_one_failure_ends_the_calls_that_would_wait_for_it(logs, tmp_path):
    with pytest.raises(ProcessFailed, match="status 3, after 'last words'"):
        run_together([({}, partial(time.sleep, 3600)), ({}, die)])
    assert list(tmp_path.iterdir()) == logs()


def test_code_in_the_working_folder_is_not_run(tmp_path, monkeypatch):
    (tmp_path / "this.py").write_text("raise SystemExit(9)")
    monkeypatch.chdir(tmp_path)
    with python(["-m", "this"], {}, tmp_path / "log") as process:
        assert process.wait() == 0


def test_shared_memory_goes_even_if_its_engine_has_killed_itself(tmp_path):
    code = """
import os, time
from multiprocessing.shared_memory import SharedMemory
print((queue := SharedMemory(create=True, size=1)).name)
time.sleep(3)
os.killpg(0, 9)
"""
    with python(["-c", code], {}, tmp_path / "log") as process:
        process.wait()
        segment = Path("/dev/shm", (tmp_path / "log").read_text().strip())
        assert segment.exists()
        other = SharedMemory(create=True, size=1)
    other.unlink()  # which raises if another's has gone too
    assert not segment.exists()


@pytest.mark.vllm
def test_an_engine_can_name_its_processes_after_torch_has_set_its_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    code = """
import os, setproctitle
os.environ["TORCHINDUCTOR_CACHE_DIR"] += ""
setproctitle.setproctitle("named")
print(open("/proc/self/comm").read())
"""
    with python(["-c", code], {}, tmp_path / "log") as process:
        process.wait()
    assert (tmp_path / "log").read_text().strip() == "named"
