import pytest
import torch

from dsv41_moe.adapter import workload
from dsv41_moe.adapter.bench import floor
from dsv41_moe.adapter.engine import LayerShape, Routed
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


@pytest.mark.gpu
def test_both_arms_compute_the_layer_within_the_error_and_weight_bounds(engine):
    result = run_json("bench", f"--engine={engine.name}", "--rows=5", "--rows=700")
    assert result["ok"], result
    assert [shape["shape"] for shape in result["shapes"]] == list(workload.SHAPES)
    for shape in result["shapes"]:
        assert 1 <= shape["weight_ratio"] <= 1.02
        assert "Dsv41" not in shape["stock_kernels"]
        assert all(point["arms"]["stock"]["error"] < 0.06 for point in shape["points"])
