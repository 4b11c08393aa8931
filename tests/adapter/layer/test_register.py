"""The levels, and what a process says of its models."""

import logging
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from dsv41_moe.adapter.drift.inspection import Inspection
from dsv41_moe.adapter.drift.startup import Startup
from dsv41_moe.adapter.layer import Register, audit, left
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.status import ranks
from dsv41_moe.adapter.vllm.target import VLLM
from dsv41_moe.kernels.refusal import Refusal
from tests.adapter import sources
from tests.adapter.layer.test_life import SPEC, weights

ALONE = SimpleNamespace(ranks=[0])


def register(strict):
    settings = Settings(backend="reference", strict=strict)
    inspection = SimpleNamespace(settings=settings, summary=str, identity=dict)
    return Register(inspection, logging.getLogger(__name__))


def test_a_bf16_draft_is_listed_beside_its_target_and_logged_once(caplog):
    entries, target, draft = register(1), torch.nn.Module(), torch.nn.Module()
    layer = entries.claim(target, lambda _: SPEC, ALONE)
    layer.convert(weights(), (None, None), None, bool)
    others = audit("Draft", [left(name, draft, None, 1) for name in ("a", "b")])
    with mock.patch.object(ranks, "publish") as publish:
        for model, report in ((target, audit("Target", [layer])), *[(draft, others)] * 2):
            entries.enter(model, report, log=True)
    (report,) = publish.call_args.args
    assert [layer.name for layer in report.converted()] == [SPEC.name]
    assert [name for name, _ in report.declined()] == ["draft:a", "draft:b"]
    assert caplog.messages == [
        "dsv41-moe: Draft: 2 of 2 expert layers stay on the engine's kernels "
        "(its experts are not MXFP4): a, b"
    ]


def test_level_0_refuses_to_decline_a_layer_that_another_rank_takes():
    def meet(_, identity):
        taken = {"an expert layer": "taken"}
        ranks.require_alike([("rank 0", taken), ("rank 1", identity)])

    entries, module = register(0), torch.nn.Module()
    with mock.patch.object(ranks, "meet", meet):
        assert entries.claim(module, lambda _: SPEC, ALONE).spec == SPEC
        with pytest.raises(Refusal, match="layer is declined on rank 1, and taken on rank 0"):
            entries.claim(module, lambda _: replace(SPEC, dtype=torch.half), ALONE)


def test_only_level_2_refuses_a_model_with_no_layer_for_us():
    model = torch.nn.Module()
    register(1).enter(model, audit("Dense", []), log=True)
    with pytest.raises(Refusal, match="Dense has no MXFP4 expert layer"):
        register(2).enter(model, audit("Dense", []), log=True)


class FusedMoE(torch.nn.Module):
    __module__ = "vllm.layers"

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter()


@pytest.mark.parametrize(("strict", "stops"), [("0", None), ("1", "layer"), ("2", "check")])
def test_what_a_failed_check_stops_at_each_level(monkeypatch, strict, stops):
    monkeypatch.setenv("DSV41_MOE_STRICT", strict)
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    startup, stopped = Startup(VLLM, lambda _: True), None
    with startup._watch:
        try:
            for stopped, act in (("check", startup.check), ("layer", FusedMoE), (None, int)):  # noqa: B007
                act()
        except Refusal:
            pass
    assert stopped == stops


@pytest.mark.vllm
def test_a_pin_is_known_by_its_content_and_not_by_its_path(tmp_path):
    same, other = tmp_path / "same.json", tmp_path / "other.json"
    same.write_text(text := sources.VLLM_PIN.read_text())
    other.write_text(text.replace('"symbols": {', '"symbols": {"vllm.more": "0",'))
    found = [Inspection(VLLM, Settings(pin=str(pin))).identity() for pin in ("", same, other)]
    assert found[0] == found[1]
    assert [name for name in found[0] if found[0][name] != found[2][name]] == ["DSV41_MOE_PIN"]
