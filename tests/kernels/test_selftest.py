"""The warm-up's test of its kernels, with the reference in their place."""

import pytest
import torch

from dsv41_moe.kernels.moe import Refusal, reference, warmup
from dsv41_moe.kernels.moe.selftest import self_test
from dsv41_moe.kernels.plans import PLANS
from tests import oracle
from tests.kernels.helpers import convert


def run(launch, most_rows=1000):
    experts = convert(oracle.checkpoint(5, 96, 64, bias=True), 3)
    plans, expert_map = [*PLANS.values()], torch.tensor([-1, 4, 2])
    like = next(warmup.trials(experts.layer, plans, 1, expert_map, experts.workspace.fault)).batch
    self_test(experts.layer, plans[2:], like, most_rows, launch)


@pytest.mark.parametrize(("most_rows", "widths"), [(1000, {16, 32, 64, 128}), (20, {16, 20})])
def test_every_tile_width_gets_a_call_with_something_to_sum(most_rows, widths):
    seen = {}

    def launch(layer, batch, plan):
        assert reference.run(layer, batch).sum.count_nonzero() > 0.5 * batch.out.numel()
        seen.setdefault(plan.name, set()).add(len(batch.tokens))

    run(launch, most_rows)
    assert (seen["t8b"], seen["t16"], seen["t128"]) == ({8}, {8, 16}, widths)


def test_one_wrong_value_in_one_width_is_refused():
    def launch(layer, batch, plan):
        reference.run(layer, batch)
        batch.out[-1, -1] += plan.name == "t64" and len(batch.tokens) == 32

    with pytest.raises(Refusal, match="plan t64 gives a wrong sum of small integers for 32 tokens"):
        run(launch)
