"""Capacities, the chunk, graph coverage and the plan table."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsv41_moe.adapter.notation import Override, parse_sizes, parse_table
from dsv41_moe.adapter.planning import LADDER, Decode, Limits, fit, plan_layer, ungraphed_batches
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.kernels.plans import PLANS, Geometry, choose_plan, launch_limit, scratch_bytes
from dsv41_moe.kernels.refusal import Refusal

V41 = Geometry(384, 5120, 576, 6, "fp8")
OURS = parse_sizes("1-8,10,12,14,16")
CAPTURED = (*OURS, *range(17, 33))


def limits(width=6, max_tokens=8192, graph_rows=()):
    return Limits(max_tokens, (Decode(width, 32, CAPTURED),), graph_rows)


def planned(limits=None, geometry=V41, tuned=(), **settings):
    return plan_layer(geometry, 384, limits or Limits(8192), Settings(**settings), tuned)


@pytest.mark.parametrize(
    ("limit", "chunk", "dropped"),
    [(61_717, 4096, [65536]), (3000, 2048, [4096, 65536]), (4096, 4096, [65536])],
)
def test_the_chunk_is_the_largest_capacity_that_one_launch_can_run(limit, chunk, dropped):
    fitted = fit([65536, *LADDER], limit)
    assert (fitted.chunk, fitted.dropped) == (chunk, dropped)


def test_it_is_an_error_if_no_capacity_fits():
    with pytest.raises(Refusal, match="can run 127 rows, and the least capacity is 128"):
        fit(LADDER, 127)


def test_the_launch_limit_is_the_lesser_of_the_scratchs_and_the_kernels():
    small = planned(Limits(65536), scratch_mb=300)
    assert scratch_bytes(V41, small.launch_limit) <= 300 << 20
    assert scratch_bytes(V41, small.launch_limit + 1) > 300 << 20
    assert (small.chunk, small.dropped) == (3856, [4096, 65536])
    assert small.scratch_bytes == scratch_bytes(V41, 3856)
    assert "4096,65536" in small.warnings()[0]
    large = planned(Limits(140_000), scratch_mb=65536)
    assert (large.launch_limit, large.dropped) == (launch_limit(V41), [140_000])


@given(st.integers(1, 1 << 20), st.integers(1, 2048))
def test_the_built_in_ladder_runs_the_largest_batch_in_the_fewest_chunks(tokens, scratch_mb):
    plan = planned(Limits(tokens), scratch_mb=scratch_mb)
    chunks = len(list(plan.schedule().cut(tokens)))
    assert (chunks - 1) * plan.launch_limit < tokens
    assert plan.scratch_bytes <= scratch_mb << 20


def test_capacities_are_the_graphs_rows_and_a_ladder_that_ends_at_the_token_limit():
    plan = planned(limits(max_tokens=600, graph_rows=(7,)))
    assert plan.capacities == sorted({7, *(6 * batch for batch in CAPTURED), 128, 256, 512, 600})
    assert plan.warnings() == []


@pytest.mark.parametrize("width", [6, 5])
def test_the_graphs_that_a_list_of_batch_sizes_leaves_out_are_named(width):
    plan = planned(limits(width, graph_rows=(8, 120)), graph_bs=OURS)
    assert plan.uncovered_rows == [width * batch for batch in range(17, 33)]
    assert plan.capacities == sorted({8, *(width * batch for batch in OURS), *LADDER, 8192})
    assert f"graphs of {width * 17},{width * 18}," in plan.warnings()[0]


def test_a_graph_that_falls_on_a_rung_is_covered():
    assert 128 not in planned(limits(4), graph_bs=OURS).uncovered_rows


@pytest.mark.parametrize(
    ("max_tokens", "graph_rows", "batches"),
    [(8192, (), "33-100"), (8192, (305,), "51-100"), (300, (), "33-50"), (8192, (600,), "")],
)
def test_the_decode_batches_that_no_graph_can_hold(max_tokens, graph_rows, batches):
    engine = Limits(max_tokens, (Decode(6, 100, CAPTURED),), graph_rows)
    assert ungraphed_batches(engine) == list(parse_sizes(batches))


@pytest.mark.parametrize("scratch_mb", [20, 2048])
def test_up_to_140000_rows_no_plan_gets_more_than_its_capacity(scratch_mb):
    plan = planned(limits(), scratch_mb=scratch_mb, plan_table=parse_table("100-110=t128"))
    schedule = plan.schedule()
    assert schedule.chunk == plan.chunk
    for rows in range(140_001) if scratch_mb > 20 else range(0, 140_001, 61):
        done = 0
        for piece in schedule.cut(rows):
            assert piece.start == done
            assert 0 < piece.rows <= piece.plan.capacity <= plan.launch_limit
            done += piece.rows
        assert done == rows


def test_the_first_entry_that_matches_wins_within_its_top_k():
    table = parse_table("6=heur,1-200@k3=t32,1-12@k6=t64,10-130=t128,9000-1000000000=t1a")
    names = {
        top_k: planned(limits(), Geometry(384, 5120, 576, top_k, "fp8"), plan_table=table)
        .schedule()
        .plan_for
        for top_k in (3, 6)
    }
    rows = (5, 6, 12, 13, 130, 131, 8192)
    assert [names[6](n).name for n in rows] == ["t64", "t8a", "t64", "t128", "t128", "t32", "t128"]
    assert [names[3](n).name for n in rows] == ["t32", "t8a", "t32", "t32", "t32", "t32", "t128"]


def test_a_tuned_table_comes_after_the_plan_table_and_heur_overrides_it():
    plan = planned(tuned=[Override(1, 8192, "t8b")], plan_table=parse_table("1-4=t64,5-128=heur"))
    assert plan.plans == [
        Override(1, 4, "t64"),
        Override(5, 128, "t32"),
        Override(129, 8192, "t8b"),
    ]


def test_the_built_in_choice_counts_the_experts_of_all_ranks():
    whole, share = (planned(geometry=Geometry(n, 5120, 576, 6, "fp8")) for n in (384, 48))
    assert share.plans == whole.plans


entries = st.builds(
    lambda first, span, plan, top_k: Override(first, first + span, plan, top_k),
    st.integers(0, 320),
    st.integers(0, 80),
    st.sampled_from([*PLANS, "heur"]),
    st.sampled_from([None, 3, 6]),
)


@given(st.lists(entries, max_size=6))
def test_every_row_count_gets_the_plan_that_a_walk_through_the_table_gives(table):
    plan = planned(limits(max_tokens=300), plan_table=tuple(table))
    schedule = plan.schedule()
    for rows in range(1, 301):
        matches = [e.plan for e in table if e.first <= rows <= e.last and e.top_k != 3]
        wanted = [*matches, "heur"][0]
        if wanted == "heur":
            wanted = choose_plan(V41, min(c for c in plan.capacities if c >= rows)).name
        assert schedule.plan_for(rows).name == wanted
