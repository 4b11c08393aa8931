"""Prove that our kernels run, that a walk repeats, and that a fault stops the server."""

from collections.abc import Callable, Iterator

import msgspec

from dsv41_moe.adapter.engine import Serving
from dsv41_moe.adapter.gates import drill
from dsv41_moe.adapter.gates.receipt import (
    Check,
    Evidence,
    Receipt,
    cache_copies,
    gather_evidence,
    judge,
    verdict,
)
from dsv41_moe.adapter.gates.session import Session, open_session
from dsv41_moe.adapter.gates.setup import STRICT, Subject, prepared
from dsv41_moe.adapter.gates.tape import Tape
from dsv41_moe.adapter.settings import Settings


class GateResult(msgspec.Struct, frozen=True):
    ok: bool
    receipt: Receipt
    checks: list[Check]
    not_proved: list[str]


def _not_proved(evidence: Evidence, tape: Tape, serving: Serving) -> list[str]:
    layout = evidence.layouts[0]
    gaps = (
        (True, "That the model's answers are right: `demo` and `diff` compare values"),
        (True, "Batches of several requests, long prompts, speculation and torch.compile"),
        (True, "That a cache outside the server's processes takes nothing from a faulty step"),
        (not serving.gpu, "The tuned kernels and CUDA graphs: the reference backend ran"),
        (layout.ranks == 1, "Joins, and agreement between ranks: one rank ran"),
        (
            layout.ranks > 1 and cache_copies(layout) == 1,
            "Equal caches: each rank has its own heads",
        ),
        (layout.shared_experts, "The engine's sum of our output and its shared experts"),
        (tape.sha256 is None, "That the tape is the one that was meant: it has no sha256"),
    )
    return [text for applies, text in gaps if applies]


def _differences(first: Receipt, second: Receipt) -> Iterator[str]:
    for name in first.__struct_fields__:
        if getattr(first, name) != getattr(second, name):
            yield f"a second walk has another {name}"


def _stale_metrics(session: Session) -> Iterator[str]:
    def current() -> bool:
        shown = [{each.name: each.calls for each in rank.layers} for rank in drill.shown(session)]
        return shown == session.calls()

    if not drill.comes_true(current):
        yield "/metrics does not have the devices' counts"


def examine(session: Session, tape: Tape, serving: Serving) -> GateResult:
    """The walks alone, which leave the server running."""
    first, second = (gather_evidence(session, tape.tokens) for _ in range(2))
    pairs = zip(*(judge(each, tape.tokens, serving) for each in (first, second)), strict=True)
    checks = [again if check.ok else check for check, again in pairs]
    checks += [
        verdict("repeat", _differences(first.receipt, second.receipt), "two walks, one receipt"),
        verdict("metrics", _stale_metrics(session), "/metrics has the devices' counts"),
    ]
    ok = all(check.ok for check in checks)
    return GateResult(ok, first.receipt, checks, _not_proved(first, tape, serving))


def prove(
    session: Session, tape: Tape, serving: Serving, progress: Callable[[str], None]
) -> GateResult:
    """The walks and, if they pass, the faults, which end the server."""
    progress(f"Walking {len(tape.tokens) - 1} steps, twice")
    _, receipt, checks, gaps = msgspec.structs.astuple(walked := examine(session, tape, serving))
    if not walked.ok:
        return GateResult(False, receipt, checks, [*gaps, "Faults: none was injected"])
    progress("Injecting faults")
    checks += drill.drill(session, tape.tokens)
    return GateResult(all(check.ok for check in checks), receipt, checks, gaps)


def longest_request(tape: Tape) -> int:
    return max(len(tape.tokens), 1 + max(drill.AFTER) + drill.SPARE_TOKENS)


def run_gate(
    subject: Subject, tape: Tape, settings: Settings, progress: Callable[[str], None]
) -> GateResult:
    tokens = longest_request(tape)
    with prepared(subject, settings, progress, tokens=tokens, graphs=True) as serving:
        progress(f"Starting {subject.engine.target.title}'s server, which takes a minute or more")
        with open_session(subject.engine, serving, STRICT) as session:
            return prove(session, tape, serving, progress)
