"""What only the tuned kernels have: plans, scratch, chunks, graphs and compilation."""

import pytest
import torch
import triton

from dsv41_moe.kernels.moe import Experts, Refusal, Workspace
from dsv41_moe.kernels.moe.devices import gpu_of
from dsv41_moe.kernels.moe.pipeline import launch
from dsv41_moe.kernels.plans import PLANS, scratch_bytes
from tests import oracle
from tests.kernels.helpers import convert, same_bits

pytestmark = pytest.mark.gpu

# Long enough for every ring to wrap, with a short last step and a partial last block.
EXPERTS, HIDDEN, INTERMEDIATE, TOP_K = 24, 2272, 608, 4


@pytest.fixture(scope="module")
def tensors():
    return oracle.checkpoint(EXPERTS, HIDDEN, INTERMEDIATE, bias=True, device="cuda")


@pytest.fixture(scope="module")
def experts(tensors, precision):
    return convert(tensors, TOP_K, oracle.GPT_OSS, precision=precision)


def inputs(rows, seed=0):
    return oracle.inputs(rows, HIDDEN, EXPERTS, TOP_K, seed=seed, device="cuda")


def test_every_plan_gives_the_same_bits_and_they_match_the_reference(experts, tensors):
    call = inputs(700)
    whole = experts(*call)
    reference = convert(
        tensors, TOP_K, oracle.GPT_OSS, precision=experts.precision, backend="reference"
    )
    assert experts.backend == gpu_of(experts.device).families[0]
    assert oracle.error(whole, reference(*call)) < oracle.FROM_REFERENCE[experts.precision]
    for plan in PLANS.values():
        for rows in (1, 7, 50, 700):
            assert same_bits(experts(*(part[:rows] for part in call), plan=plan), whole[:rows]), (
                plan
            )


def test_small_integers_are_exact_under_every_plan(tensors, precision):
    """With alpha 0 the sigmoid is one half, and no sum is long enough to round."""
    generator = torch.Generator("cuda").manual_seed(0)
    integers = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    for name in ("w13", "w2"):
        integers[name] = tensors[name] & 0xAA  # 0, 1 and -1
        integers[f"{name}_scale"].random_(126, 128, generator=generator)
    x, ids, weights = inputs(700)
    x = x.sign() * (x.abs() > 2.8)
    call = (x, ids, torch.ones_like(weights))
    experts, reference = (
        convert(integers, TOP_K, (None, 0.0, 0.0), precision=precision, backend=backend)
        for backend in ("auto", "reference")
    )
    wanted = reference(*call)
    assert wanted.count_nonzero() > 0.9 * wanted.numel()
    for plan in PLANS.values():
        assert torch.equal(experts(*call, plan=plan), wanted), plan


def test_ten_thousand_calls_of_any_size_and_routing_give_the_bits_of_their_rows_alone(experts):
    generator = torch.Generator().manual_seed(0)
    x, ids, weights = inputs(2048)
    ids[:512] = torch.randint(-1, EXPERTS, (512, TOP_K), generator=generator)  # with repeats
    ids[512:768] %= 2
    alone = torch.cat(
        [experts(*row) for row in zip(*(t.split(1) for t in (x, ids, weights)), strict=True)]
    )
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    for size, window, start in torch.rand(10_000, 3, generator=generator).tolist():
        rows = torch.randint(int(2048**window), (int(3000**size),), generator=generator)
        rows = ((rows + int(2048 * start)) % 2048).cuda()
        got = experts(x[rows], ids[rows], weights[rows])
        wrong += (got.view(torch.int16) != alone[rows].view(torch.int16)).sum()
    assert wrong == 0


def test_a_graphs_replays_are_counted_and_its_capture_is_not(experts):
    call = inputs(5)
    experts(*call)
    before, graph = experts.counters.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        experts(*call)
    for _ in range(7):
        graph.replay()
    assert (experts.counters - before).tolist() == [7, 35]


@pytest.mark.fp8
@pytest.mark.parametrize(("hidden", "intermediate"), [(32768, 64), (64, 32768)])
def test_the_warm_ups_small_integers_are_exact_at_the_widest_layers(hidden, intermediate):
    experts = convert(oracle.checkpoint(1, hidden, intermediate, device="cuda"), 1, precision="fp8")
    workspace, plans = Workspace(), [PLANS["t128"]]
    experts.warm(128, workspace, plans=plans)
    assert workspace.scratch.any()


def test_a_kernel_that_is_wrong_in_one_tile_width_is_refused_at_warm_up(monkeypatch):
    experts, stock = (
        convert(oracle.checkpoint(3, 96, 160, device="cuda"), 2),
        launch.Launcher.__call__,
    )

    def miscompiled(launcher, batch, buffers, plan):
        stock(launcher, batch, buffers, plan)
        if plan.tokens == 128 and len(batch.tokens) == 32:
            batch.out[31, 95] += 1

    monkeypatch.setattr(launch.Launcher, "__call__", miscompiled)
    with pytest.raises(Refusal, match="plan t128 gives a wrong sum of small integers for 32"):
        experts.warm(128, Workspace(), plans=[PLANS["t64"], PLANS["t128"]])


def test_a_small_scratch_runs_in_chunks(experts):
    call = inputs(1000)
    workspace = Workspace(limit=scratch_bytes(experts.geometry, 77))
    assert same_bits(experts(*call, workspace=workspace), experts(*call))
    assert workspace.scratch.nbytes == workspace.limit


def test_more_rows_than_32_bits_can_index(experts):
    call = inputs(500)
    repeats = 2**31 // (500 * TOP_K * HIDDEN) + 2
    got = experts(*(part.repeat(repeats, 1) for part in call), workspace=Workspace(limit=8 << 30))
    assert (got.view(repeats, 500, HIDDEN) == experts(*call)).all()


def test_an_expert_that_starts_past_four_gibibytes():
    count = 2**32 // (HIDDEN * INTERMEDIATE) + 2
    tensors = oracle.checkpoint(count, HIDDEN, INTERMEDIATE, device="cuda")
    last = {name: tensor[-EXPERTS:].clone() for name, tensor in tensors.items()}
    experts = Experts.from_mxfp4(**tensors, top_k=TOP_K, precision="bf16")
    x, ids, weights = inputs(20)
    got = experts(x, count - 1 - ids, weights)
    wanted = oracle.layer(last, oracle.SWIGLU, x, EXPERTS - 1 - ids, weights)
    assert oracle.error(got, wanted) < oracle.ERROR_BOUND["bf16"]


@pytest.mark.parametrize("rows", [1, 40, 300])
def test_a_graph_replays_new_inputs_even_after_the_scratch_has_grown(experts, rows):
    workspace, call = Workspace(), inputs(rows)
    experts(*call, workspace=workspace)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = experts(*call, workspace=workspace)
    old_size = workspace.scratch.nbytes
    experts(*inputs(1000), workspace=workspace)
    bystander = torch.zeros(old_size, dtype=torch.uint8, device="cuda")
    for seed in (1, 2):
        for static, fresh in zip(call, inputs(rows, seed), strict=True):
            static.copy_(fresh)
        graph.replay()
        assert same_bits(out, experts(*call))
    assert not bystander.any()


@pytest.mark.parametrize("rows", [2, 90])
def test_layers_share_a_scratch_back_to_back(experts, rows):
    """In a graph, each call starts while the one before it is still running."""
    other = convert(oracle.checkpoint(7, HIDDEN, 96, device="cuda"), TOP_K)
    x, ids, weights = inputs(rows)
    calls = [(experts, ids), (other, ids % 7), (other, ids * 0 - 1), (experts, ids.flip(0))] * 4

    def chain(workspace):
        states = [x]
        for layer, routes in calls:
            states.append(layer(states[-1], routes, weights, workspace=workspace))
        return torch.stack(states)

    wanted, shared, graph = chain(None), Workspace(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(shared)
    for _ in range(20):
        graph.replay()
        assert same_bits(got, wanted)


def test_after_warming_no_call_compiles_allocates_scratch_or_waits(precision, monkeypatch):
    experts = convert(oracle.checkpoint(200, 128, 64, device="cuda"), 2, precision=precision)
    workspace = Workspace()
    experts.warm(9000, workspace)
    scratch, compiled = workspace.scratch, []
    call = oracle.inputs(9001, 128, 200, 2, device="cuda")
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **kernel: compiled.append(kernel)
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        for rows in (1, 2, 8, 16, 17, 64, 128, 129, 999, 4096, 9000):
            x, ids, weights = (part[1 : 1 + rows] for part in call)
            experts(x, ids, weights, workspace=workspace)
            experts(x, ids.long(), weights.bfloat16(), workspace=workspace)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiled
    assert workspace.scratch is scratch
