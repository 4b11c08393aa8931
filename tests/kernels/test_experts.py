"""What a call means, on the reference backend and on the tuned kernels alike."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dsv41_moe.kernels.moe import Activation, Experts, Refusal, Workspace
from dsv41_moe.kernels.plans import PLANS, Schedule, scratch_bytes
from tests import oracle
from tests.kernels.helpers import convert, same_bits

EXPERTS, HIDDEN, INTERMEDIATE, TOP_K = 12, 320, 288, 3


@pytest.fixture(scope="module")
def tensors(device):
    return oracle.checkpoint(EXPERTS, HIDDEN, INTERMEDIATE, device=device)


@pytest.fixture(scope="module")
def experts(tensors, precision):
    return convert(tensors, TOP_K, precision=precision)


@pytest.fixture
def call(device):
    return oracle.inputs(100, HIDDEN, EXPERTS, TOP_K, device=device)


def assert_right(got, experts, tensors, *call, activation=oracle.DEEPSEEK):
    wanted = oracle.layer(tensors, activation, *call)
    assert oracle.error(got, wanted) < oracle.ERROR_BOUND[experts.precision]


@given(
    count=st.integers(1, 20),
    hidden=st.sampled_from([32, 96, 160, 256]),
    intermediate=st.sampled_from([32, 96, 192, 288]),
    rows=st.integers(16, 50),
    activation=st.sampled_from([oracle.SWIGLU, oracle.DEEPSEEK, oracle.GPT_OSS]),
    bias=st.booleans(),
    data=st.data(),
)
def test_reference_on_odd_shapes(
    precision, count, hidden, intermediate, rows, activation, bias, data
):
    top_k, seed = data.draw(st.integers(1, count)), data.draw(st.integers(0, 1000))
    tensors = oracle.checkpoint(count, hidden, intermediate, bias=bias, seed=seed)
    experts = convert(tensors, top_k, activation, precision=precision)
    call = oracle.inputs(rows, hidden, count, top_k, seed=seed)
    assert experts.backend == "reference"
    assert_right(experts(*call), experts, tensors, *call, activation=activation)


@pytest.mark.parametrize(
    ("count", "hidden", "intermediate", "top_k"),
    [(1, 32, 32, 1), (5, 96, 96, 2), (40, 736, 192, 16), (1100, 64, 160, 9)],
)
def test_awkward_shapes_with_bias(device, precision, count, hidden, intermediate, top_k):
    tensors = oracle.checkpoint(count, hidden, intermediate, bias=True, device=device)
    experts = convert(tensors, top_k, oracle.GPT_OSS, precision=precision)
    call = oracle.inputs(70, hidden, count, top_k, device=device)
    got = experts(*call)
    assert_right(got, experts, tensors, *call, activation=oracle.GPT_OSS)
    assert same_bits(experts(*(part[:1] for part in call)), got[:1])


@pytest.mark.parametrize(
    "activation", [oracle.DEEPSEEK, oracle.GPT_OSS, oracle.KIMI, (3.0, 0.5, -2.0)]
)
def test_each_layer_has_its_own_activation(tensors, precision, call, activation):
    x, ids, weights = call
    loud = (8 * x, ids, weights)
    experts = convert(tensors, TOP_K, activation, precision=precision)
    got = experts(*loud)
    assert oracle.error(got, oracle.layer(tensors, activation, *loud)) < (
        0.1 if precision == "fp8" else 0.004  # what survives a clamp has the error of what did not
    )
    assert oracle.error(got, oracle.layer(tensors, oracle.SWIGLU, *loud)) > 0.5


@pytest.mark.parametrize(
    ("first", "second", "gain"),
    [
        ((10.0, 1.0, 0.0), (1.0, 1.0, 0.0), 2.0),
        ((10.0, 1.0, 0.0), (5e-4, 1.0, 0.0), 1e-3),
        ((7.0, 1.702, 1.0), (7.0, -1.702, 1.0), 2.0),
        ((7.0, 1.702, 1.0), (7.0, -4000.0, 1.0), 1e-3),
    ],
    ids=["limits", "limits near zero", "alphas", "alphas near zero"],
)
def test_two_models_in_one_process_keep_their_own_constants(
    tensors, precision, call, device, first, second, gain
):
    """Each row tells them apart: its two references differ by half of the larger, or more."""
    x, ids, weights = call
    call, workspace = ((x * gain), ids, weights), Workspace(device)
    models = [convert(tensors, TOP_K, each, precision=precision) for each in (first, second)]
    wanted = [oracle.layer(tensors, each, *call) for each in (first, second)]
    sizes = torch.stack([each.norm(dim=1) for each in wanted])
    assert ((wanted[0] - wanted[1]).norm(dim=1) >= sizes.amax(0) / 2).all()
    for model in models:
        model.warm(len(x), workspace)
    for model, own, size in zip(models, wanted, sizes, strict=True):
        errors = (model(*call, workspace=workspace) - own).norm(dim=1) / size
        assert errors.max() < 2 * oracle.ERROR_BOUND[precision]


def test_a_schedule_changes_no_bit(experts, call):
    plans = [*PLANS.values()]
    schedule, whole = Schedule(zip((2, 7, 41), plans[::3], strict=True)), experts(*call)
    for rows in (0, 1, 7, 8, 41, 42, 100):
        assert same_bits(experts(*(part[:rows] for part in call), plan=schedule), whole[:rows])


def test_a_plan_that_is_handed_too_many_rows_refuses_before_it_launches(experts, call):
    (plan,) = Schedule([(99, PLANS["t1a"])]).plans
    out, workspace = torch.ones_like(call[0]), Workspace(experts.device)
    with pytest.raises(Refusal, match="plan t1a was handed 100 rows"):
        experts(*call, out=out, workspace=workspace, plan=plan)
    assert (out == 1).all()
    assert workspace.scratch.nbytes == 0


def test_a_row_has_the_same_bits_alone_and_in_any_batch(experts, call):
    whole = experts(*call)
    for rows in (slice(0, 1), slice(99, 100), slice(3, 10), slice(11, 72)):
        assert same_bits(experts(*(part[rows] for part in call)), whole[rows])


@pytest.mark.parametrize("rows", [5, 40, 100])
def test_ids_of_minus_one_add_nothing(experts, tensors, call, rows):
    x, ids, weights = (part[:rows] for part in call)
    ids[0], ids[1::2, 1] = -1, -1
    weights[ids < 0] = torch.nan
    got = experts(x, ids, weights)
    assert not got[0].any()
    assert_right(got, experts, tensors, x, ids, weights)
    assert not experts(x, torch.full_like(ids, -1), weights).any()
    assert not experts.workspace.fault.item()


def test_no_rows(experts, call):
    assert experts(*(part[:0] for part in call)).shape == (0, HIDDEN)


@pytest.mark.parametrize("rows", [8, 100])
def test_every_slot_on_one_expert(experts, tensors, call, rows):
    x, ids, weights = (part[:rows] for part in call)
    ids.fill_(EXPERTS - 1)
    assert_right(experts(x, ids, weights), experts, tensors, x, ids, weights)


@pytest.mark.parametrize("rows", [8, 100])
def test_an_expert_map_keeps_this_devices_share(experts, tensors, device, rows):
    expert_map = torch.full((3 * EXPERTS,), -1, dtype=torch.int32, device=device)
    expert_map[1::3] = torch.arange(EXPERTS).flip(0)
    x, ids, weights = oracle.inputs(rows, HIDDEN, 3 * EXPERTS, TOP_K, device=device)
    ids[0, 0] = -1
    local = torch.where(ids < 0, -1, expert_map[ids])
    assert_right(experts(x, ids, weights, expert_map), experts, tensors, x, local, weights)


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("bad", [EXPERTS, -2, 2**32])
def test_an_id_that_names_no_expert_sets_the_fault_word(experts, call, device, bad, mapped):
    x, ids, weights = call
    expert_map = torch.arange(EXPERTS, device=device) if mapped else None
    workspace, ids = Workspace(device), ids.long()
    ids[7, 1] = -1
    wanted = experts(x, ids, weights, expert_map, workspace=workspace)
    assert not workspace.fault.item()
    ids[7, 1] = bad
    assert same_bits(experts(x, ids, weights, expert_map, workspace=workspace), wanted)
    assert workspace.fault.item()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_harms_no_other(experts, call, poison):
    x, ids, weights = call
    clean = experts(x, ids, weights)
    x[4], ids[4] = poison, 0
    got = experts(x, ids, weights)
    others = torch.arange(len(x)) != 4
    assert same_bits(got[others], clean[others])
    assert got[4].isnan().all()


def test_rows_of_zeros_and_of_tiny_values_give_zeros(experts, call):
    x, ids, weights = call
    x[0], x[1], x[2] = 0, 1e-38, 1e-40
    assert not experts(x, ids, weights)[:3].any()


def test_scales_far_apart_stay_exact_in_bf16(tensors, call):
    tensors = tensors | {"w13_scale": tensors["w13_scale"].clone()}
    tensors["w13_scale"][:, :, 1:] -= 40
    x, ids, weights = call
    x[:, 32:] *= 2.0**40  # so that the small groups matter as much as the large one
    experts = convert(tensors, TOP_K)
    assert experts.precision == "bf16"
    assert_right(experts(x, ids, weights), experts, tensors, x, ids, weights)


@pytest.mark.fp8
def test_fp8_holds_its_whole_window_of_scales(device, call):
    tensors = oracle.checkpoint(EXPERTS, HIDDEN, INTERMEDIATE, device=device)
    tensors["w13_scale"][:, :, 0], tensors["w13_scale"][:, :, 1:] = 134, 123
    x, ids, weights = call
    x[:, :32] = 0  # only the groups at the bottom of the window count
    experts = convert(tensors, TOP_K, precision="fp8")
    assert_right(experts(x, ids, weights), experts, tensors, x, ids, weights)


def test_strided_unaligned_and_otherwise_typed_inputs(experts, call):
    x, ids, weights = call
    weights = weights.bfloat16()
    wanted = experts(x, ids, weights.float())
    unaligned = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    strided, out = (x.new_empty(HIDDEN, len(x)).T for _ in range(2))
    assert same_bits(experts(unaligned, ids.long(), weights), wanted)
    assert experts(strided.copy_(x), ids.T.contiguous().T, weights, out=out) is out
    assert same_bits(out.contiguous(), wanted)
    assert same_bits(experts(x, ids, weights, out=x), wanted)


def test_a_layer_is_rebuilt_around_tensors_that_an_engine_owns(experts, call):
    owned = {name: tensor.clone() for name, tensor in experts.tensors().items()}
    assert all(len(tensor) == EXPERTS for tensor in owned.values())
    rebuilt = experts.with_tensors(owned)
    assert same_bits(rebuilt(*call), experts(*call))
    owned["w2_codes"].zero_()
    assert not rebuilt(*call).any()
    del owned["w13_exponents"]
    with pytest.raises(Refusal, match="w13_exponents is missing"):
        experts.with_tensors(owned)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("x", lambda x: x.half()),
        ("x", lambda x: x[:, :64]),
        ("topk_ids", lambda ids: ids[:, :2]),
        ("topk_ids", lambda ids: ids.float()),
        ("topk_weights", lambda weights: weights[1:]),
        ("topk_weights", lambda weights: weights.to("meta")),
    ],
)
def test_inputs_that_would_be_misread_are_refused(experts, call, name, spoil):
    arguments = dict(zip(("x", "topk_ids", "topk_weights"), call, strict=True))
    with pytest.raises(Refusal, match=f"refuses: {name} is "):
        experts(**arguments | {name: spoil(arguments[name])})


def test_an_output_inside_the_scratch_is_refused(experts, call, device):
    workspace = Workspace(device)
    out = workspace.reserve(experts.geometry, 100).partials[: 100 * HIDDEN].view(100, HIDDEN)
    with pytest.raises(Refusal, match="out lies in the workspace's scratch"):
        experts(*call, out=out, workspace=workspace)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k": 33}, "the top-k is 33"),
        ({"w2": torch.zeros(2, 64, 24, dtype=torch.uint8)}, "the intermediate size is 48"),
        ({"w13_scale": torch.ones(2, 64, 2)}, "w13_scale is torch.float32"),
        ({"w2_bias": torch.ones(2, 32)}, r"w2_bias is torch.float32 \[2, 32\]"),
        ({"backend": "hopper"}, "the weights are on cpu"),
    ],
)
def test_malformed_layers_are_refused(change, message):
    with pytest.raises(Refusal, match=message):
        Experts.from_mxfp4(**oracle.checkpoint(2, 64, 32) | {"top_k": 1} | change)


@pytest.mark.parametrize("arguments", [(0.0,), (torch.nan,), (7.0, torch.inf)])
def test_a_meaningless_activation_is_refused(arguments):
    with pytest.raises(Refusal, match="a positive limit"):
        Activation(*arguments)


def test_a_call_is_counted_once_with_all_its_rows_and_a_warm_up_is_not(tensors, call, device):
    experts = convert(tensors, TOP_K)
    workspace = Workspace(device, scratch_bytes(experts.geometry, 7))
    experts.warm(7, workspace, plans=[PLANS["t1a"]])
    experts.trace(*call)
    experts(*(part[:0] for part in call))
    assert experts.counters.tolist() == [0, 0]
    experts(*call, workspace=workspace)
    experts(*call, plan=Schedule([(30, PLANS["t1a"])]))
    experts(*(part[:1] for part in call))
    assert experts.counters.tolist() == [3, 201]


def test_the_fault_word_keeps_the_first_fault_and_its_layers_tag(tensors, call, device):
    x, ids, weights = call
    ids[50, 0] = EXPERTS
    workspace = Workspace(device)
    for tag in (7, 9):
        experts = convert(tensors, TOP_K)
        experts.tag = tag
        experts(x, ids, weights, workspace=workspace)
    assert workspace.fault.item() == 7 * 256 + 1


@pytest.mark.fp8
def test_a_few_channels_a_thousand_times_the_rest_cost_no_more_than_scales_for_groups(device):
    """Those channels' weights are zero, so that the others alone decide the result."""
    tensors = oracle.checkpoint(EXPERTS, 1024, 256, device=device)
    tensors["w13"][:, :, ::128] = 0
    x, ids, weights = oracle.inputs(100, 1024, EXPERTS, TOP_K, device=device)
    x[:, ::256] *= 1000
    wanted = oracle.layer(tensors, oracle.DEEPSEEK, x, ids, weights)
    grouped = oracle.layer(tensors, oracle.DEEPSEEK, x, ids, weights, oracle.fp8_in_groups)
    got = convert(tensors, TOP_K, precision="fp8")(x, ids, weights)
    assert oracle.error(got, wanted) < 1.1 * oracle.error(grouped, wanted)


def test_seventy_thousand_tokens(device, precision):
    tensors = oracle.checkpoint(4, 64, 32, device=device)
    experts = convert(tensors, 2, precision=precision)
    call = oracle.inputs(70_001, 64, 4, 2, device=device)
    assert_right(experts(*call), experts, tensors, *call)


@pytest.mark.parametrize("rows", [1, 100])
def test_each_traced_stage_follows_from_the_one_before(experts, tensors, call, rows):
    x, ids, weights = (part[:rows] for part in call)
    ids[0, 1] = -1
    stages, rounding = experts.trace(x, ids, weights), oracle.ERROR_BOUND[experts.precision]
    assert torch.equal(stages.route.long(), ids.long())
    assert oracle.error(stages.quantise, x) < rounding
    assert oracle.error(stages.requantise, stages.first_gemm) < rounding
    assert same_bits(stages.sum, experts(x, ids, weights))
    assert not any(stage[0, 1].any() for stage in stages[2:5])
    w13, w2 = (oracle.weights(tensors[w], tensors[f"{w}_scale"])[ids[-1, 2]] for w in ("w13", "w2"))
    gate, up = (w13 @ stages.quantise[-1].double()).chunk(2)
    activated = torch.nn.functional.silu(gate.clamp(max=10)) * up.clamp(-10, 10)
    assert oracle.error(stages.first_gemm[-1, 2], activated) < 0.004
    assert oracle.error(stages.second_gemm[-1, 2], w2 @ stages.requantise[-1, 2].double()) < 0.004
