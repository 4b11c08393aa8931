"""The benchmark of a whole model, in the real vLLM."""

import json

import pytest
from msgspec.structs import replace

from dsv41_moe.adapter.bench.model import Load, compare_loads, run_model
from dsv41_moe.adapter.engine import Batching
from dsv41_moe.adapter.process import run_apart
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.tuning.timing import Span, busy_milliseconds
from dsv41_moe.kernels.refusal import Refusal
from tests.adapter import configs
from tests.adapter.bench.on_a_cpu import VllmOnACpu, as_if_on_a_gpu
from tests.adapter.cli.command import run_json

LOAD = Load((1, 3), decode_steps=4, decode_rounds=1, prefill_tokens=240, prefill_rounds=1)


def timed(folder):
    config = configs.SMALL_GPT_OSS | {"num_local_experts": 64, "num_experts_per_tok": 2}
    (folder / "config.json").write_text(json.dumps(config))
    flags = ["--worker-cls=tests.adapter.bench.stock_worker.Worker"]
    with as_if_on_a_gpu():
        return list(run_model(VllmOnACpu(), str(folder), flags, LOAD, Settings(), 900, print))


def test_loads_are_compared_expert_by_expert():
    routes = compare_loads([[6, 2, 0, 0], [2, 2, 2, 2]], [[4, 4, 0, 0], [2, 2, 2, 2]])
    assert (routes.busiest, routes.agreement) == (2, 14 / 16)


def test_kernels_that_overlap_keep_the_gpu_busy_once():
    spans = [
        Span(start * 10**6, end * 10**6, "") for start, end in ((1, 5), (2, 3), (4, 7), (9, 10))
    ]
    assert busy_milliseconds(spans) == 7


@pytest.mark.vllm
@pytest.mark.slow
def test_both_arms_route_alike_and_unevenly_and_only_one_is_ours(tmp_path):
    early, *_, result = timed(tmp_path)
    assert (early.ok, early.steps) == (False, [replace(result.steps[0], gpu_ms=None)])
    assert all(list(step.gpu_ms) == ["ours", "stock"] for step in result.steps)
    assert result.ok
    assert result.dummy_weights
    assert "2 of 2 expert layers converted" in result.summary
    assert result.stock_kernels == "Noise"
    assert [(step.kind, step.tokens) for step in result.steps] == [
        ("decode", 1),
        ("decode", 3),
        ("prefill", 240),
    ]
    assert result.counted_calls == 2 * 2 * (8 + 12) + 2
    assert result.routes.agreement > 0.99
    assert result.routes.busiest > 5


def _refusal(flag):
    with pytest.raises(Refusal) as refusal:
        VllmOnACpu().model_runner()(Batching("model", True, 3, 64, 64, (flag,)))
    return refusal.value.found


def _refusals(*flags):
    return list(map(_refusal, flags))


@pytest.mark.vllm
def test_flags_that_cannot_work_are_refused():
    environment = VllmOnACpu().environment(gpu=False)
    unknown, small = run_apart(environment, _refusals, "--port=1", "--max-num-seqs=2")
    assert "unrecognized arguments: --port" in unknown
    assert small == "--max-num-seqs is 2"


@pytest.mark.gpu
@pytest.mark.vllm
def test_deepseek_is_timed_on_a_gpu(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(configs.DEEPSEEK_V41))
    result = run_json("bench", str(tmp_path), "--engine=vllm", "--requests=4")
    assert result["ok"], result
    assert "backend hopper" in result["summary"]
    assert all(min(step["gpu_ms"].values()) > 0 for step in result["steps"])
    assert result["routes"]["agreement"] > 0.95
    assert result["routes"]["busiest"] > 5
