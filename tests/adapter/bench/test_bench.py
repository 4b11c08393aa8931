import pytest
import torch

from dsv41_moe.adapter import workload
from dsv41_moe.adapter.bench import floor
from dsv41_moe.adapter.bench.run import waves
from dsv41_moe.adapter.bench.shapes import parse_shape
from dsv41_moe.adapter.engine import LayerShape, Routed
from dsv41_moe.adapter.tuning import timing
from tests import oracle
from tests.adapter.cli.command import run_json


@pytest.mark.parametrize(
    ("family", "activation"), [("deepseek", oracle.DEEPSEEK), ("gpt-oss", oracle.GPT_OSS)]
)
def test_errors_are_taken_against_the_right_answer(family, activation):
    shape = LayerShape(family, 6, 256, 96, 2)
    weights, (call, *_) = workload.make_weights(shape, "cpu"), workload.make_calls(shape, 30, "cpu")
    tensors = {name: tensor for name, tensor in weights._asdict().items() if tensor is not None}
    assert ("w2_bias" in tensors) == (family == "gpt-oss")
    wanted = oracle.layer(tensors, activation, *call[:3])
    assert oracle.error(workload.expected(shape, weights, call), wanted) < 1e-5


def test_a_peer_that_routes_for_itself_gets_the_same_routes():
    calls = workload.make_calls(workload.SHAPES["oss120"], 24, "cpu")
    for call in calls:
        weights = torch.zeros(24, 128).scatter(1, call.topk_ids.long(), call.topk_weights)
        torch.testing.assert_close(call.logits.float().softmax(-1), weights)
    assert len({int(call.topk_ids.flatten().mode().values) for call in calls}) > len(calls) / 2


@pytest.mark.parametrize(
    ("rows", "precision", "microseconds"),
    [(1, "fp8", (2 * 3e6 * 17 / 32 + 4000) / 1e6), (1000, "fp8", 60), (1000, "bf16", 120)],
)
def test_the_floor_is_the_longer_of_reading_and_multiplying(rows, precision, microseconds):
    shape, ceilings = LayerShape("plain", 8, 1000, 1000, 2), floor.Ceilings(1, 200, 100)
    tokens, ids = torch.empty(rows, 1000, dtype=torch.bfloat16), torch.tensor([[3, 5]] * rows)
    calls = [Routed(tokens, ids, None, None)]
    assert floor.floor_us(shape, calls, ceilings, precision) == pytest.approx(microseconds)


def test_the_floor_of_a_share_counts_its_own_experts_alone():
    shape, ceilings = LayerShape("plain", 8, 1000, 1000, 2, shares=2), floor.Ceilings(1, 200, 100)
    tokens, ids = torch.empty(1000, 1000, dtype=torch.bfloat16), torch.tensor([[3, 4]] * 1000)
    assert floor.floor_us(
        shape, [Routed(tokens, ids, None, None)], ceilings, "fp8"
    ) == pytest.approx(30)


def test_routings_load_the_experts_evenly_unevenly_or_only_a_few_of_ours():
    def loads(routing):
        shape = LayerShape("plain", 64, 32, 32, 4, shares=4)
        calls = workload.make_calls(shape, 4096, "cpu", routing)
        return torch.stack([call.topk_ids.flatten().bincount(minlength=64) for call in calls])

    mean, few = 4096 * 4 / 64, loads("few")
    assert loads("uniform").max() < 1.3 * mean < 3 * mean < loads("skewed").amax(1).min()
    assert (few[:, :16] == 4096).sum(1).tolist() == [4] * len(few)
    assert not torch.equal(few[0], few[1])


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("128x5120x576@k3", LayerShape("deepseek", 128, 5120, 576, 3)),
        ("GPT-OSS:128x2880x2880@k4/ep2", LayerShape("gpt-oss", 128, 2880, 2880, 4, shares=2)),
        ("deepseek-v4:256x4096x512@k16", LayerShape("deepseek-v4", 256, 4096, 512, 16)),
    ],
)
def test_the_notation_of_a_shape(text, shape):
    assert parse_shape(text) == shape


def test_shapes_load_together_as_far_as_cores_and_memory_go():
    needs = {"a": (4, 50), "b": (4, 40), "c": (4, 10), "d": (4, 10), "e": (20, 1)}
    assert waves(needs, 16, 80) == [["a", "c", "d"], ["b"], ["e"]]
    assert waves(needs, 8, 100) == [["a", "b"], ["c", "d"], ["e"]]


def test_arms_take_turns_and_a_far_slower_one_is_given_up():
    order = []

    def arm(name, *samples):
        values = iter(samples)
        return lambda: order.append(name) or next(values)

    arms = {
        "a": arm("a", 99, 10, 12, 11, 50),
        "b": arm("b", 12, 12, 9, 9, 9),
        "c": arm("c", 41, 40),
    }
    assert timing.in_turns(arms, 3, 2, give_up=1.3) == {"a": 12, "b": 9, "c": 40}
    assert "".join(order) == "abcabcababab"
    # A difference of two times is below zero where the first run compiled something.
    assert timing.in_turns({"a": arm("a", -5, 3)}, 1, 1) == {"a": 3}


@pytest.mark.gpu
def test_both_arms_compute_the_layer_within_the_error_and_weight_bounds(engine):
    result = run_json("bench", f"--engine={engine.name}", "--rows=5", "--rows=700")
    assert result["ok"], result
    assert [shape["shape"] for shape in result["shapes"]] == list(workload.SHAPES)
    for shape in result["shapes"]:
        assert 0.97 <= shape["weight_ratio"] <= 1.02
        assert not any("Dsv41" in kernels for kernels in shape["kernels"].values())
        peers = engine.peers(shape["precision"])
        assert {*shape["kernels"], *shape["unavailable"]} == {"stock", *peers}
        assert all(point["arms"]["stock"]["error"] < 0.06 for point in shape["points"])


@pytest.mark.gpu
@pytest.mark.vllm
def test_a_share_of_whole_experts_runs_under_every_plan_and_routing():
    flags = "--shape=64x1024x512@k8/ep4", "--rows=33", "--routing=uniform", "--routing=few"
    result = run_json("bench", "--engine=vllm", "--peer=none", "--plans", *flags)
    assert result["ok"], result
    for point in result["shapes"][0]["points"]:
        assert point["arms"]["stock"]["error"] < 0.06
        assert len(point["plans"]["us"]) > 1
