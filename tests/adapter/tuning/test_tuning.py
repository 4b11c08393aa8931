"""Tuned tables: when a race is run, what is kept, and what a table is good for."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
from msgspec import structs

from dsv41_moe.adapter.drift.build import kernels_fingerprint
from dsv41_moe.adapter.layer import Layer, Runtime
from dsv41_moe.adapter.notation import Override
from dsv41_moe.adapter.planning import Limits
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.tuning import race, tables
from dsv41_moe.kernels.moe import LayerKey
from dsv41_moe.kernels.plans import Geometry
from tests import oracle
from tests.adapter.layer.test_life import SPEC
from tests.kernels.helpers import same_bits

LAYER = LayerKey(Geometry(384, 5120, 576, 6, "fp8"), "", "", "")
KEY = tables.TableKey("0123456789abcdef", "3.8.0", (9, 0), 132, LAYER, 384)
PLANS = [Override(1, 9, "t8b"), Override(10, 8192, "t64")]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


def test_of_eight_ranks_on_a_cold_cache_one_races():
    run = mock.Mock(side_effect=lambda: time.sleep(0.1) or PLANS)
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(tables.tuned_table, [KEY] * 8, [run] * 8)) == [PLANS] * 8
    assert run.call_count == 1


@pytest.mark.parametrize(
    "changes",
    [
        {"kernels": "f" * 16},
        {"triton": "3.6.0"},
        {"multiprocessors": 114},
        {"layer": replace(LAYER, down_bias="torch.bfloat16")},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_table_serves_only_the_key_that_it_was_raced_for(changes):
    other = structs.replace(KEY, **changes)
    tables.tuned_table(KEY, lambda: PLANS)
    assert tables.stored_table(other) == []
    tables.table_path(KEY).rename(tables.table_path(other))
    assert tables.stored_table(other) == []


@pytest.mark.parametrize("damage", [lambda text: text[:50], lambda text: text.replace("t64", "t9")])
def test_a_damaged_table_is_ignored_with_a_warning_and_raced_again(damage, caplog):
    tables.tuned_table(KEY, lambda: PLANS)
    path = tables.table_path(KEY)
    path.write_text(damage(path.read_text()))
    assert tables.stored_table(KEY) == []
    assert str(path) in caplog.text
    assert tables.tuned_table(KEY, lambda: PLANS[:1]) == tables.stored_table(KEY) == PLANS[:1]


def test_a_cache_that_cannot_be_written_stops_nothing(cache, caplog):
    (cache / "dsv41-moe").touch()
    assert tables.tuned_table(KEY, lambda: PLANS) == PLANS
    assert "serves this process only" in caplog.text


@pytest.mark.gpu
def test_plans_are_raced_only_when_asked_and_only_once(cache):
    spec = replace(SPEC, experts=32, routed_experts=32, hidden=1024, intermediate=512)
    spec = replace(spec, device=torch.device("cuda"), limits=Limits(600))
    call = oracle.inputs(100, spec.hidden, spec.experts, spec.top_k, device="cuda")

    def start(tune):
        layer = Layer(spec, Runtime(Settings(tune=tune)))
        tensors = oracle.checkpoint(spec.experts, spec.hidden, spec.intermediate, device="cuda")
        with mock.patch.object(race, "race", wraps=race.race) as raced:
            layer.convert(list(tensors.values()), (None, None), None, bool)
        ready = layer.converted()
        return raced.call_count, ready.plan.plans, ready.experts(*call, plan=ready.schedule)

    races, plans, outputs = zip(*map(start, (False, True, True, False)), strict=True)
    assert races == (0, 1, 0, 0)
    assert plans[0] != plans[1] == plans[2] == plans[3]
    assert same_bits(outputs[0], outputs[1])
    (path,) = cache.rglob("*.json")
    assert json.loads(path.read_text())["key"]["kernels"] == kernels_fingerprint()
