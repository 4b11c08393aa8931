"""One real server of two ranks on the CPU: broken in each way, mended, and then gated."""

from contextlib import contextmanager

import psutil
import pytest

from dsv41_moe.adapter.engine import Serving
from dsv41_moe.adapter.gates import diff, drill, gate
from dsv41_moe.adapter.gates.session import open_session
from dsv41_moe.adapter.gates.setup import STRICT
from dsv41_moe.adapter.gates.tape import BUILT_IN, Tape
from tests.adapter.gates import sabotage
from tests.paths import ROOT, python_path

SHORT = Tape(1, BUILT_IN.tokens[:4])


@pytest.fixture(scope="module")
def tiny(engine, tmp_path_factory):
    from dsv41_moe.adapter.demo.tiny import write_tiny

    return write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def serving(tiny):
    return Serving(str(tiny.folder), 2, False, gate.longest_request(BUILT_IN), False, False)


@pytest.fixture(scope="module")
def session(engine, serving, tmp_path_factory):
    modules = str(tmp_path_factory.mktemp("modules"))
    variables = STRICT | {"PYTHONPATH": python_path(behind=ROOT), "HF_MODULES_CACHE": modules}
    with open_session(engine, serving, variables, print) as session:
        yield session


@contextmanager
def broken(session, rank, *act):
    session.ask(sabotage.commit, rank, *act)
    try:
        yield
    finally:
        session.ask(sabotage.undo)


def failures(result):
    assert result.ok == all(check.ok for check in result.checks)
    return {check.name: check.detail for check in result.checks if not check.ok}


def test_two_ranks_give_transformers_tokens(session, tiny):
    with broken(session, None, sabotage.listen):
        session.walk(tiny.prompt, tiny.expected_tokens)
    assert session.ask(sabotage.heard) == [tiny.expected_tokens] * 2


def test_every_process_of_the_server_keeps_to_the_loopback_interface(session):
    front = psutil.Process(session.server.process.pid)
    links = [link for each in (front, *front.children(True)) for link in each.net_connections()]
    assert {link.laddr.ip for link in links} == {"127.0.0.1"}


def _import_as_sglang_does(_, folder):
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    get_class_from_dynamic_module("own.Model", folder)


def test_a_rank_of_sglang_may_not_import_a_models_code(engine, session, tmp_path):
    if engine.name == "vllm":
        pytest.skip("vLLM asks for consent itself")
    (tmp_path / "own.py").write_text("class Model: ...")
    with pytest.raises(RuntimeError, match="--trust-remote-code"):
        session.ask(_import_as_sglang_does, str(tmp_path))


@pytest.mark.parametrize(
    ("rank", "act", "check", "detail"),
    [
        (1, (sabotage.skipped_layer,), "calls", "layers.1.mlp.experts 0 times on rank 1"),
        (None, (sabotage.stock_kernels,), "calls", "0 times on rank 0, in 3 steps"),
        (1, (sabotage.perturbed, "post_attention_layernorm"), "hidden", "rank 1 and rank 0 differ"),
        (1, (sabotage.wrong_join,), "joins", "not the sum of the ranks' parts"),
        (1, (sabotage.nan_output,), "logits", "not finite"),
        (None, (sabotage.other_answers,), "input", "did not read the tape"),
        (1, (sabotage.frozen_cache,), "cache", "step 0 wrote nothing to the cache of rank 1"),
    ],
    ids=["skipped", "stock", "perturbed", "join", "nan", "tape", "cache"],
)
def test_a_broken_rank_turns_the_gate_red(session, serving, rank, act, check, detail):
    with broken(session, rank, *act):
        result = gate.prove(session, SHORT, serving, print)
    assert detail in failures(result)[check]
    assert "Faults: none was injected" in result.not_proved


def test_walks_that_differ_turn_it_red_and_say_where_they_part(session, serving):
    with broken(session, 0, sabotage.changing_output):
        result = gate.examine(session, SHORT, serving)
    assert failures(result) == {
        "repeat": "two walks part at step 0 on rank 0, in the output of model.layers.1.mlp.experts"
    }


def test_a_topology_or_graphs_that_did_not_run_turn_it_red(session, serving):
    for change, detail in (
        ({"expert_parallel": True}, "not as asked"),
        ({"graphs": True}, "only 0"),
    ):
        result = gate.examine(session, SHORT, serving._replace(**change))
        assert list(failures(result)) == ["topology"]
        assert detail in failures(result)["topology"]


def test_caches_that_should_be_copies_and_are_not_turn_it_red(session, serving, monkeypatch):
    monkeypatch.setattr(
        session, "layouts", [each._replace(cache_heads=1) for each in session.layouts]
    )
    assert failures(gate.examine(session, SHORT, serving)) == {
        "cache": "the caches of rank 1 and rank 0 differ from step 0"
    }


def test_a_fault_that_goes_unread_turns_it_red(session):
    with broken(session, 0, sabotage.deaf):
        (check,) = drill.drill(session, SHORT.tokens)
    assert (check.ok, check.detail) == (False, "rank 0, after token 1: 5 tokens were sent")


def compared(session, ways=diff.batch_and_walk, against="batch"):
    """The engines' attention moves a few last bits between a batch and a walk."""
    return diff.conclude(session, against, ways(session, SHORT.tokens), 3, tolerance=0.03)


@pytest.mark.parametrize("stage", ["attention", "router", *diff.INNER, "experts"])
def test_diff_names_the_stage_in_which_a_fault_was_planted(session, stage):
    act = sabotage.planted, stage
    if stage in ("attention", "router"):
        act = sabotage.perturbed_in_batches, {"attention": "attn", "router": "mlp.router"}[stage]
    elif stage == "experts":
        act = (sabotage.doubled_in_batches,)
    with broken(session, None, *act):
        result = compared(session)
    first = result.first_divergent
    assert (first.layer, first.stage) == ("model.layers.1.mlp.experts", stage)
    assert 0 < first.differing <= first.values
    if stage != "experts":  # which is ours to answer for only if attention moved no bit
        assert result.ok == (stage in ("attention", "router"))


def test_diff_finds_nothing_in_a_sound_server(session):
    assert compared(session).first_divergent is None
    result = compared(session, diff.ours_and_reference, "reference")
    assert result.ok
    assert [stage.differing for stage in result.stages] == [0] * 2 * 9


def test_the_gate_passes_and_ends_the_server(session, serving):
    result = gate.prove(session, Tape(1, BUILT_IN.tokens[:41]), serving, print)
    receipt = result.receipt
    assert failures(result) == {}
    assert [check.name for check in result.checks][-7:] == ["fault"] * 6 + ["exit"]
    assert receipt.calls == receipt.joins == [40 * 2] * 2
    assert (receipt.positions, receipt.join_error) == ((0, 39), 0)
    assert (receipt.topology.ranks, receipt.topology.intermediate_per_rank) == (2, 96)
    assert session.server.process.returncode not in (0, None)
