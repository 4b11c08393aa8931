"""Prove that our kernels run, that a walk repeats, and that a fault stops the server."""

from collections.abc import Callable, Iterator
from itertools import product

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
from dsv41_moe.adapter.probe.records import digest
from dsv41_moe.adapter.settings import Settings

_TAPS = ("input", "input"), ("logits", "router's logits"), ("output", "output")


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


def _differences(first: Evidence, second: Evidence) -> Iterator[str]:
    """Where two walks first part, which tells the engine's share from ours, and then what else."""
    steps = (zip(*(walk.steps for walk in each.walks), strict=False) for each in (first, second))
    for index, (ones, others) in enumerate(zip(*steps, strict=False)):
        for layer, (tap, what) in product(ones[0].layers, _TAPS):
            for rank, (one, other) in enumerate(zip(ones, others, strict=True)):
                if digest(one.layers[layer][tap]) != digest(other.layers[layer][tap]):
                    yield f"two walks part at step {index} on rank {rank}, in the {what} of {layer}"
    for name in Receipt.__struct_fields__:
        if getattr(first.receipt, name) != getattr(second.receipt, name):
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
        verdict("repeat", _differences(first, second), "two walks, one receipt"),
        verdict("metrics", _stale_metrics(session), "/metrics has the devices' counts"),
    ]
    ok = all(check.ok for check in checks)
    return GateResult(ok, first.receipt, checks, _not_proved(first, tape, serving))


def prove(
    session: Session, tape: Tape, serving: Serving, progress: Callable[[str], None]
) -> GateResult:
    """The walks and then, even if they do not repeat, the faults, which end the server."""
    progress(f"Walking {len(tape.tokens) - 1} steps, twice")
    _, receipt, checks, gaps = msgspec.structs.astuple(examine(session, tape, serving))
    if not all(check.ok or check.name == "repeat" for check in checks):
        return GateResult(False, receipt, checks, [*gaps, "Faults: none was injected"])
    progress(f"Injecting {len(drill.AFTER)} faults on each rank, of which the last ends the server")
    checks += drill.drill(session, tape.tokens)
    return GateResult(all(check.ok for check in checks), receipt, checks, gaps)


def longest_request(tape: Tape) -> int:
    return max(len(tape.tokens), 1 + max(drill.AFTER) + drill.SPARE_TOKENS)


def run_gate(
    subject: Subject, tape: Tape, settings: Settings, progress: Callable[[str], None]
) -> GateResult:
    tokens = longest_request(tape)
    with (
        prepared(subject, settings, progress, tokens=tokens, graphs=True) as serving,
        open_session(subject.engine, serving, STRICT, progress) as session,
    ):
        return prove(session, tape, serving, progress)
