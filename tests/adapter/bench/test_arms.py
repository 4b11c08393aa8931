"""The benchmark of single layers from end to end, and the processes of its arms."""

import math
import os
import signal
import time
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from dsv41_moe.adapter.bench.arm import LayerArm, Loaded
from dsv41_moe.adapter.bench.run import Request, _entries, run_bench
from dsv41_moe.adapter.bench.worker import Worker
from dsv41_moe.adapter.engine import Peer
from dsv41_moe.adapter.process import ProcessFailed
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.vllm.driver import Vllm
from dsv41_moe.kernels.refusal import Refusal
from tests.adapter.bench.on_a_cpu import FAULTY_ROWS, VllmOnACpu, as_if_on_a_gpu


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return lambda: list(tmp_path.glob("*.log"))


def started(value):
    worker = Worker({}, partial(nullcontext, value), 60)
    worker.ready()
    return closing(worker)


def test_a_worker_answers_and_leaves_no_log(logs):
    with started("a,b") as worker:
        assert worker.call(str.split, ",") == ["a", "b"]
    assert logs() == []


def test_a_worker_outlives_a_method_that_raises(logs):
    with started("x") as worker:
        with pytest.raises(ProcessFailed, match="ValueError: invalid literal"):
            worker.call(int)
        assert worker.call(str.upper) == "X"
    assert "Traceback" in logs()[0].read_text()


@pytest.mark.parametrize(
    ("value", "method", "cause"),
    [
        (signal.SIGKILL, signal.raise_signal, "its process ended with status -9"),
        (600, time.sleep, "it gave no answer in 0.2 s"),
    ],
)
def test_a_worker_that_crashes_or_hangs_says_so_and_keeps_its_log(value, method, cause, logs):
    with started(value) as worker:
        process = worker._process.pid
        worker._patience = 0.2 if method is time.sleep else 60
        with pytest.raises(ProcessFailed, match=cause) as failure:
            worker.call(method)
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)
    assert logs() == [Path(str(failure.value).split()[-1])]


def test_a_shape_that_the_gpu_cannot_hold_is_refused():
    with as_if_on_a_gpu(), pytest.raises(Refusal, match="at most this GPU's 80 GiB"):
        next(run_bench(VllmOnACpu(), Request(["4096x8192x8192@k8"]), Settings(), print))


class Scripted:
    """In place of an arm's process. It fails as it loads, or dies after a count of samples."""

    closed = False

    def __init__(self, cases, us=30.0, error=0.01, failure=None, samples=math.inf):
        self._us, self._failure, self._samples = us, failure, samples
        self._loaded = Loaded("Kernels", "fp8", 1, dict.fromkeys(cases, error))

    def ready(self):
        if self._failure:
            raise ProcessFailed(self._failure)

    def call(self, method, *_):
        self._samples -= method is LayerArm.sample
        if self._samples < 0:
            self.close()
            raise ProcessFailed("it died")
        return self._loaded if method is LayerArm.loaded else self._us

    def close(self):
        self.closed = True


def scripted(script, peers=(), absent="flashinfer"):
    """A run of two shapes, and each arm's variables. An arm's script has an entry for each load."""
    variables = {}

    def start(environment, make, _):
        order = make.args[0]
        arm = f"{order.shape.experts} {'ours' if order.settings else order.backend}"
        variables[arm] = environment
        return Scripted(order.cases, **(script.get(arm) or [{}]).pop(0))

    request = Request(["8x64x32@k2", "16x64x32@k2"], [1, 2, 3], peers=peers)
    with (
        as_if_on_a_gpu(),
        mock.patch("dsv41_moe.adapter.bench.race.Worker", start),
        mock.patch("dsv41_moe.adapter.bench.run.versions"),
        mock.patch.object(Peer, "installed", lambda peer: peer.package != absent),
        mock.patch.object(Vllm, "environment", return_value={}),
    ):
        *_, result = run_bench(Vllm(), request, Settings(), print)
    return result, variables


def test_rows_past_the_scratch_are_cut_as_a_server_would_cut_them():
    request = Request(["plain:896x3584x384@k16"], [2000, 20000], peers=["none"])
    (entry,) = _entries(Vllm(), request, Settings()).values()
    assert sorted(entry.order.settings.ladder) == [2000, 10000, 20000]


def test_a_shape_that_fails_leaves_the_others_and_a_starved_arm_loads_again():
    starved = {"failure": "OutOfMemoryError: CUDA out of memory"}
    result, _ = scripted(
        {"8 ours": [{"failure": "no kernels"}], "16 auto": [starved], "16 marlin": [starved] * 2}
    )
    (shape,) = result.shapes
    assert (result.ok, result.failed) == (False, {"8x64x32@k2": "no kernels"})
    assert shape.unavailable == {
        "flashinfer": "the package flashinfer is not installed",
        "marlin": starved["failure"],
    }
    assert list(shape.points[0].arms) == ["ours", "stock", "humming", "humming-bf16"]


def test_an_arm_that_dies_leaves_its_earlier_points_and_a_wrong_one_is_never_the_fastest():
    result, _ = scripted(
        {
            "8 ours": [{"us": 10, "samples": 40}],
            "8 marlin": [{"us": 20, "samples": 25}],
            "8 humming": [{"us": 1, "error": 0.5}, {"us": 25}],
        }
    )
    first, whole = result.shapes
    fastest = [(point.fastest_peer, point.peer_ratio) for point in first.points]
    assert fastest == [("marlin", 2), ("humming-bf16", 2.5)]
    assert first.unavailable["marlin"] == "it died"
    assert result.failed == {"8x64x32@k2 at 3 rows, skewed": "it died"}
    assert len(whole.points) == 3


@pytest.mark.parametrize("peers", [(), ("flashinfer",)])
def test_flashinfer_builds_its_kernels_only_if_it_is_named(peers):
    _, variables = scripted({}, peers, absent=None)
    assert ("FLASHINFER_DISABLE_JIT" in variables["8 flashinfer_cutlass"]) == (not peers)


@pytest.mark.vllm
def test_in_the_engine_a_peer_and_a_point_that_fail_are_named_and_the_rest_are_timed():
    name, rows = "gpt-oss:8x256x96@k2/ep2", [3, FAULTY_ROWS]
    request = Request([name], rows, ["skewed", "few"], ["marlin"], every_plan=True)
    with as_if_on_a_gpu():
        early, *_, result = run_bench(VllmOnACpu(), request, Settings(), print)
    assert (early.ok, list(early.failed), len(early.shapes[0].points)) == (False, [name], 1)
    assert list(result.failed) == [f"{name} at 5 rows, {routing}" for routing in request.routings]
    assert all("a planted fault" in cause for cause in result.failed.values())
    (shape,) = result.shapes
    assert "MARLIN" in shape.unavailable["marlin"]
    assert [point.routing for point in shape.points] == request.routings
    for point in shape.points:
        assert list(point.arms) == ["ours", "stock"]
        assert all(0 < arm.error < 0.004 and arm.host_us > 0 for arm in point.arms.values())
        assert point.plans.built_in == point.plan
        assert len(point.plans.us) > 1
    assert (result.mean_ratio, shape.precision) == (pytest.approx(3), "bf16")
