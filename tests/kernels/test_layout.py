import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dsv41_moe.kernels.moe import Experts, Refusal, fragments, layout, mxfp4
from tests import oracle
from tests.kernels.helpers import convert

widths = st.integers(1, 7).map(lambda groups: 32 * groups)
seeds = st.integers(0, 2**31)


def assert_holds_exactly(experts, tensors):
    packed, precision = experts.layer, experts.precision
    for expert in range(packed.geometry.experts):
        gate, up = fragments.split_pairs(layout.unpack(packed.gate_up, expert, precision).T)
        down = layout.unpack(packed.down, expert, precision)[: packed.geometry.hidden]
        for name, got in (("w13", torch.cat([gate.T, up.T])), ("w2", down)):
            wanted = oracle.weights(tensors[name][expert], tensors[f"{name}_scale"][expert])
            assert torch.equal(got.double(), wanted)


@given(experts=st.integers(1, 3), hidden=widths, intermediate=widths, seed=seeds)
def test_packing_keeps_every_weight(precision, experts, hidden, intermediate, seed):
    spread = 12 if precision == "fp8" else 100
    tensors = oracle.checkpoint(experts, hidden, intermediate, seed=seed, spread=spread)
    assert_holds_exactly(convert(tensors, 1, precision=precision), tensors)


def test_packing_slice_by_slice_keeps_every_weight(monkeypatch):
    monkeypatch.setattr(layout, "SLICE_BYTES", 10_000)
    tensors = oracle.checkpoint(5, 64, 64)
    assert_holds_exactly(convert(tensors, 1), tensors)


@pytest.mark.parametrize(("precision", "run"), [("fp8", 4), ("bf16", 2)])
def test_a_weight_lands_in_the_thread_that_wgmma_expects(precision, run):
    for row, column in ((0, 0), (9, 5), (23, 17), (63, 31), (64 + 40, 32 + 14)):
        codes = torch.zeros(128, 32, dtype=torch.uint8)
        codes[row, column // 2] = 0xF << 4 * (column % 2)
        words = fragments.order_codes(codes, precision).view(torch.int32).view(2, 2, 4, 32, 2)
        lane = 4 * (row % 8) + column // run % 4
        place = [row // 64, column // 32, row % 64 // 16, lane, row // 8 % 2]
        assert words.nonzero().tolist() == [place]


def test_interleaved_rows_pack_to_the_same_bytes():
    tensors = oracle.checkpoint(2, 64, 96, bias=True)
    in_turns = {
        name: torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2) if "w13" in name else tensor
        for name, tensor in tensors.items()
    }
    plain, interleaved = convert(tensors, 1), convert(in_turns, 1, interleaved=True)
    torch.testing.assert_close(interleaved.tensors(), plain.tensors(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("hidden", "intermediate"), [(5120, 576), (5120, 288), (4096, 512), (2880, 2880)]
)
def test_conversion_is_in_place_and_adds_under_one_percent(hidden, intermediate, precision):
    tensors = oracle.checkpoint(1, hidden, intermediate)
    packed = Experts.from_mxfp4(**tensors, top_k=1, precision=precision).tensors()
    for name in ("w13", "w2"):
        assert packed[f"{name}_codes"].data_ptr() == tensors[name].data_ptr()
        residuals, scales = packed[f"{name}_residuals"], tensors[f"{name}_scale"]
        if precision == "bf16":
            assert residuals.data_ptr() == scales.data_ptr()
        else:
            assert 2 * residuals.untyped_storage().nbytes() == scales.nbytes
    assert sum(t.nbytes for t in packed.values()) < 1.01 * sum(t.nbytes for t in tensors.values())


@pytest.mark.parametrize(
    ("scales", "chosen"),
    [((116, 127), "fp8"), ((115, 127), "bf16"), ((0, 127), "bf16"), ((0, 3), "fp8")],
)
def test_auto_takes_fp8_only_where_it_is_exact(scales, chosen):
    tensors = oracle.checkpoint(2, 64, 32)
    tensors["w13_scale"][1, 7] = torch.tensor(scales)
    experts = convert(tensors, 1)
    assert experts.precision == chosen
    assert_holds_exactly(experts, tensors)


@pytest.mark.parametrize("scale", [0, 254])
def test_a_group_of_zeros_does_not_force_bf16(scale):
    tensors = oracle.checkpoint(1, 64, 32)
    tensors["w13"][0, 3, :16] = 0x80  # 0 and -0
    tensors["w13_scale"][0, 3, 0] = scale
    experts = convert(tensors, 1)
    assert experts.precision == "fp8"
    assert_holds_exactly(experts, tensors)


@pytest.mark.parametrize(
    ("scale", "precision", "message"),
    [
        (100, "fp8", r"expert 2 has scales 2\*\*\d+ apart"),
        (255, "auto", "w2_scale of expert 2 holds the byte 255"),
        (124, "int4", "the precision is 'int4'"),
    ],
)
def test_a_refused_checkpoint_is_left_as_it_was(scale, precision, message):
    tensors = oracle.checkpoint(3, 64, 64)
    tensors["w2_scale"][2, 5, 1] = scale
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    with pytest.raises(Refusal, match=message):
        Experts.from_mxfp4(**tensors, top_k=1, precision=precision)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0)


def test_scales_too_far_apart_even_for_bf16_are_refused():
    tensors = oracle.checkpoint(1, 64, 32)
    tensors["w13_scale"][0, 0] = torch.tensor([0, 133])
    with pytest.raises(Refusal, match=r"at most 2\*\*132"):
        convert(tensors, 1)


@given(seed=seeds, exponent=st.integers(-60, 60))
def test_quantising_picks_the_nearest_code_and_clips_nothing(seed, exponent):
    values = torch.randn(4, 64, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    values[0, :32] = 0
    codes, scales = mxfp4.quantize(values)
    rounded = oracle.weights(codes, scales)
    assert torch.equal(mxfp4.dequantize(codes, scales).double(), rounded)
    grid = torch.stack(
        [oracle.weights(torch.full_like(codes, 17 * code), scales) for code in range(16)]
    )
    assert torch.equal((rounded - values).abs(), (grid - values).abs().amin(0))
    assert (values.abs() <= grid.amax(0)).all()
