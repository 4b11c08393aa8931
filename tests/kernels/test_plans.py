import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsv41_moe.kernels import plans
from dsv41_moe.kernels.moe import Refusal, Workspace

widths = st.integers(1, 256).map(lambda groups: 32 * groups)
geometries = st.builds(
    plans.Geometry,
    st.integers(1, 1024),
    widths,
    widths,
    st.integers(1, 32),
    st.sampled_from(["fp8", "bf16"]),
)
TARGET, DRAFT = plans.Geometry(384, 5120, 576, 6, "fp8"), plans.Geometry(128, 5120, 576, 3, "bf16")


@given(geometries, st.integers(0, 200_000))
def test_the_choice_is_a_plan_that_warming_compiles(geometry, rows):
    assert plans.choose_plan(geometry, rows) in plans.PLANS.values()


def test_each_family_can_build_each_plan_in_each_precision():
    assert [list(tilings) for tilings in plans.TILINGS.values()] == [list(plans.PLANS)] * 4


@pytest.mark.parametrize("capacities", [(), (0, 8)])
def test_a_schedule_needs_capacities_that_hold_a_row(capacities):
    with pytest.raises(Refusal, match="the capacities are"):
        plans.Schedule((rows, plans.choose_plan(TARGET, 1)) for rows in capacities)


def test_tiles_widen_with_the_load():
    widths = [plans.choose_plan(TARGET, rows).tokens for rows in (2, 3, 48, 96, 1024, 8192)]
    assert widths == [1, 8, 16, 32, 64, 128]


@pytest.mark.parametrize(
    ("intermediate", "widths"), [(288, [1, 8, 16, 32]), (2304, [8, 32, 32, 64])]
)
def test_a_small_layer_skips_the_sort_for_longer_and_has_narrower_tiles(intermediate, widths):
    geometry = plans.Geometry(384, 5120, intermediate, 6, "fp8")
    assert [plans.choose_plan(geometry, rows).tokens for rows in (3, 48, 96, 192)] == widths


@given(geometries, st.integers(1, 5000))
def test_scratch_regions_are_aligned_and_apart(geometry, rows):
    end = 0
    for region in plans.scratch_regions(geometry, rows).values():
        assert region.start % 256 == 0
        assert region.start >= end
        end = region.stop
    assert end == plans.scratch_bytes(geometry, rows)


@given(geometries, st.integers(4 << 20, 64 << 30))
def test_a_chunk_is_the_most_that_fits_the_budget_and_32_bits(geometry, budget):
    def fits(rows):
        elements = rows * geometry.top_k * max(geometry.hidden, geometry.intermediate)
        return plans.scratch_bytes(geometry, rows) <= budget and elements < 2**31

    rows = plans.chunk_rows(geometry, budget)
    assert fits(rows)
    assert not fits(rows + 1)


def test_a_budget_too_small_for_one_token_is_refused():
    with pytest.raises(Refusal, match="limited to 1000 bytes"):
        plans.chunk_rows(TARGET, 1000)


def test_a_workspace_grows_to_its_largest_layer_and_no_further():
    workspace = Workspace("cpu")
    for geometry in (DRAFT, TARGET):
        workspace.reserve(geometry, 64)
    scratch = workspace.scratch
    assert scratch.nbytes == plans.scratch_bytes(TARGET, 64)
    for rows in (1, 40, 50, 64):
        assert all(workspace.reserve(geometry, rows).rows >= rows for geometry in (DRAFT, TARGET))
    assert workspace.scratch is scratch


def test_a_workspace_stops_at_its_limit():
    workspace = Workspace("cpu", limit=plans.scratch_bytes(TARGET, 10))
    assert workspace.reserve(TARGET, 1000).rows == 10
    assert workspace.scratch.nbytes == workspace.limit
