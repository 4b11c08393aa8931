"""Routing, quantising and summing, under Triton's interpreter."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dsv41_moe.kernels.moe.reference import quantize_rows
from dsv41_moe.kernels.plans import Geometry
from tests import oracle
from tests.kernels import interpreted


@pytest.fixture(scope="module")
def interpret():
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, os.putenv, ("TRITON_INTERPRET", "1")) as process:
        yield lambda *task: process.submit(*task).result()


def assert_tiles_cover_routes(tables, wanted_experts, tile_tokens):
    tiled, sizes = {}, {}
    for entry in tables["tiles"]:
        size, expert, first = entry & 0xFFFF, entry >> 16 & 0xFFFF, entry >> 32
        sizes.setdefault(expert, []).append(size)
        for route in tables["sorted_routes"][first : first + size]:
            assert route not in tiled
            tiled[route] = expert
    assert tiled == {route: expert for route, expert in enumerate(wanted_experts) if expert >= 0}
    assert all(
        set(runs[:-1]) <= {tile_tokens} and runs[-1] <= tile_tokens for runs in sizes.values()
    )
    assert all(map(all, sizes.values())), "an empty tile would end a program"
    assert tables["drawn"] == [0, 0]
    assert tables["progress"] == [0] * len(tiled)


@settings(max_examples=20)
@example(rows=1400, top_k=13, experts=100, tile_tokens=32, mapped=True, seed=0)  # long shares
@given(
    rows=st.sampled_from([1, 3, 11, 32, 80]),
    top_k=st.sampled_from([1, 6, 8, 13]),
    experts=st.sampled_from([1, 5, 100]),
    tile_tokens=st.sampled_from([8, 32]),
    mapped=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_every_route_is_in_one_tile_of_its_expert(
    interpret, rows, top_k, experts, tile_tokens, mapped, seed
):
    generator = torch.Generator().manual_seed(seed)
    known = 2 * experts if mapped else experts
    ids = torch.randint(-1, known, (rows, top_k), generator=generator)  # with repeats
    expert_map = (torch.randperm(known, generator=generator) - experts).clamp(min=-1)
    wanted = torch.where(ids < 0, -1, expert_map[ids]) if mapped else ids
    tables = interpret(
        interpreted.route,
        Geometry(experts, 32, 32, top_k, "bf16"),
        torch.zeros(rows, 32, dtype=torch.bfloat16),
        ids,
        expert_map if mapped else None,
        tile_tokens,
    )
    assert_tiles_cover_routes(tables, wanted.flatten().tolist(), tile_tokens)


@pytest.mark.parametrize("rows", [2, 257])
def test_routing_drops_bad_ids_and_quantises_tokens(interpret, rows):
    x = (torch.arange(rows * 96).view(rows, 96) % 15 - 7).bfloat16()
    ids = torch.zeros(rows, 4, dtype=torch.int32)
    ids[1] = torch.tensor([3, -2, 2, 10**9])
    tables = interpret(interpreted.route, Geometry(3, 96, 32, 4, "fp8"), x, ids, None, 8)
    assert_tiles_cover_routes(tables, [0] * 4 + [-1, -1, 2, -1] + [0] * 4 * (rows - 2), 8)
    assert tables["scales"][:rows] == [2**-6] * rows
    assert tables["tokens"][: x.numel()] == (64 * x).flatten().tolist()


def test_a_rows_scale_is_the_smallest_power_of_two_that_fits(interpret):
    peaks = [448.0, 450.0, -1.75, 1.0, 3e38, 1e-37, 0.0, torch.inf, torch.nan]
    wanted = [1.0, 2.0, 2**-8, 2**-8, 2.0**120, 2**-126, 2**-126, torch.nan, torch.nan]
    rows = torch.zeros(len(peaks) + 1, 96, dtype=torch.bfloat16)
    rows[:, 77] = torch.tensor([*peaks, 1.0])
    values, scales, progress = interpret(interpreted.quantize, rows)
    for got in (scales[:-1], quantize_rows(rows[:-1])[1].flatten()):
        torch.testing.assert_close(got, torch.tensor(wanted), rtol=0, atol=0, equal_nan=True)
    assert values[:4, 77].tolist() == [448, 224, -448, 256]
    assert scales[-1] == 0, "a row past the count was written"
    assert progress[: len(rows)] == [1] * len(peaks) + [0]


@pytest.mark.parametrize(("absent", "word"), [(-1, 0), (-2, 3 * 256 + 1), (9, 3 * 256 + 1)])
def test_the_sum_weights_served_routes_skips_the_rest_and_reports(interpret, absent, word):
    _, ids, weights = oracle.inputs(5, 32, 9, 3)
    partials = torch.randn(5, 3, 1056, generator=torch.Generator().manual_seed(0)).bfloat16()
    ids[0], ids[2, 1] = -1, -1
    wanted = (partials.double() * torch.where(ids < 0, 0, weights)[:, :, None]).sum(1)
    partials[ids < 0], weights[ids < 0] = torch.nan, torch.nan
    geometry = Geometry(9, 1056, 32, 3, "bf16")
    ids[2, 1] = absent
    got, *reports = interpret(interpreted.combine, geometry, partials, ids, weights)
    assert reports == [[11, 2**40 + 5], word]
    # The interpreter truncates to bf16 where a GPU rounds.
    torch.testing.assert_close(got.double(), wanted, rtol=2**-7, atol=1e-6)
