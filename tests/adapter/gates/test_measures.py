"""What the gate and `diff` make of tensors, with no engine."""

import msgspec
import pytest
import torch

from dsv41_moe.adapter.cli.show_proof import show_diff
from dsv41_moe.adapter.gates import diff
from dsv41_moe.adapter.gates.receipt import Receipt, join_error
from dsv41_moe.kernels.moe import Stages
from tests import oracle
from tests.adapter.gates.sabotage import plant
from tests.kernels.helpers import convert

RECEIPT_1 = b"""{"format": 1, "engine": "vLLM 0.36.0", "numeric_class": "bf16", "topology":
{"ranks": 1, "expert_parallel": false, "experts_per_rank": 8, "intermediate_per_rank": 160,
"device": "cpu", "graph_steps": 0}, "layers": 2, "steps": 3, "input_sha256": "a", "positions":
[0, 2], "logits_sha256": "b", "calls": [6], "joins": [0], "hidden_sha256": ["c"], "cache_sha256":
["d"], "join_error": 0.0}"""


def test_a_receipt_of_format_1_opens_whole():
    receipt = msgspec.json.decode(RECEIPT_1, type=Receipt)
    assert msgspec.json.decode(msgspec.json.encode(receipt)) == msgspec.json.decode(RECEIPT_1)


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_any_order_of_bf16_sums_is_within_the_bound_and_a_lost_rank_is_not(ranks):
    parts = list(torch.randn(ranks, 4, 999, generator=torch.Generator().manual_seed(0)).bfloat16())

    def error(joined):
        return join_error([{"partial": part, "joined": joined} for part in parts])

    assert max(error(sum(parts)), error(sum(parts[::-1]))) <= (ranks > 2)
    assert error(sum(parts[1:])) > 1
    assert error(sum(parts) * torch.nan) > 1
    assert (
        error(sum(parts).view(torch.int16).bitwise_xor(1).view(torch.bfloat16)) > 1
    ) or ranks > 2


def test_differences_are_counted_and_measured_with_nan_equal_to_nan():
    first = torch.tensor([3, 4, torch.nan, 0])
    assert diff.compare("l", "s", first, first.clone(), 0) == diff.StageDiff("l", "s", 4, 0, 0, 0)
    moved = diff.compare("l", "s", first, torch.tensor([3, 3, torch.nan, 0]), 0.1)
    assert moved == diff.StageDiff("l", "s", 4, 1, 1, 0.2, ok=False)
    assert diff.compare("l", "s", first, torch.tensor([3, 4, 1, 0])).error == torch.inf


@pytest.mark.parametrize("against", ["batch", "reference"])
@pytest.mark.parametrize("stage", [None, *diff.INNER])
def test_a_fault_in_each_stage_of_an_fp8_layer_is_named(device, stage, against, capsys):
    tensors = oracle.checkpoint(8, 256, 128, device=device)
    experts = convert(tensors, 2, precision="fp8")
    x, _, weights = call = oracle.inputs(6, 256, 8, 2, device=device)
    other = experts if against == "batch" else convert(tensors, 2, backend="reference")
    alone = other.trace(*(part[-1:] for part in call))
    with plant(stage, device) if stage else torch.no_grad():
        batch = experts.trace(*call)

    def way(stages):
        taps = {"input": x, "logits": weights, "output": stages.sum}
        return diff.Way([{"layer": taps}], [{"layer": Stages(*(each[-1] for each in stages))}])

    bound = 0 if against == "batch" else diff.BOUNDS["fp8"]
    stages = list(diff.stage_diffs(way(batch), way(alone), {"layer": bound}))
    first = next((each for each in stages if not each.ok), None)
    show_diff(diff.DiffResult(not first, against, experts.backend, 5, stages, first))
    assert f"First divergent: {stage or 'none'}" in capsys.readouterr().out
