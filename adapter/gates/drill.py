"""Send a layer an id that names no expert, and see what the server does about it."""

import subprocess
import time
import uuid
from collections.abc import Callable, Iterator
from itertools import cycle, islice, product

from dsv41_moe.adapter.gates.receipt import Check, verdict
from dsv41_moe.adapter.gates.session import Session
from dsv41_moe.adapter.probe.agent import Probe
from dsv41_moe.adapter.probe.records import Order
from dsv41_moe.adapter.status import Fault, ledger, scrape
from dsv41_moe.kernels.faults import BAD_EXPERT_ID

AFTER = (1, 3, 127)
"""Tokens that are sent before each fault."""
SPARE_TOKENS = 4
_PATIENCE_SECONDS = 60
_EXIT_SECONDS = 180
"""If a scheduler is slow to end, SGLang first waits over a minute for its core dump."""
_PAUSE_SECONDS = 0.2


def comes_true(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(_PAUSE_SECONDS)
    return met


def shown(session: Session) -> list[scrape.RankStatus]:
    with session.server.open("/metrics") as response:
        return scrape.parse_ranks(response.read().decode())


def _shown_faults(session: Session) -> list[Fault]:
    ranks = shown(session)
    return [Fault(r.rank, each.name, each.fault) for r in ranks for each in r.layers if each.fault]


def _at_rest(session: Session, before: list[dict[str, int]]) -> bool:
    """Whether the steps that were under way at the fault have ended."""
    calls = session.calls(before)
    time.sleep(_PAUSE_SECONDS)
    return calls == session.calls(before) and len({n for rank in calls for n in rank.values()}) == 1


def _write(session: Session, word: int, value: int) -> None:
    for each in session.board.ledgers.values():
        each.words[word] = value


def _mishandled(session: Session, tape: list[int], fault: Fault, after: int) -> Iterator[str]:
    first, *answers = islice(cycle(tape), 1 + after + SPARE_TOKENS)
    orders = [
        (Order(answers, record=False, fault=(after, fault.layer) if rank == fault.rank else None),)
        for rank in session.board.reports
    ]
    session.ask_each(Probe.begin, orders)
    salt, named, before = uuid.uuid4().hex, fault.refusal().found, session.calls()
    reply = session.stream([first], len(answers), salt)
    if reply.tokens > after:
        yield f"{reply.tokens} tokens were sent"
    if named not in reply.error:
        yield f"the request did not fail with {named!r}, and had {reply.error[:300]!r}"

    comes_true(lambda: _at_rest(session, before))
    calls = session.calls()
    _write(session, ledger.FAULT, 0)
    retry = session.stream([first, *answers[: after + 1]], 1, salt)
    if retry.tokens or named not in retry.error:
        yield f"a retry got {retry.tokens} tokens and {retry.error[:300]!r}"
    if session.server.healthy():
        yield "the server still passes its health check"
    if not comes_true(lambda: _shown_faults(session) == [fault]):
        yield "the metrics do not show the fault"
    if session.calls() != calls:
        yield "a retry ran a layer"


def _revive(session: Session) -> None:
    """Only a process that maps the ledgers can do this, and no server does."""
    session.ask(Probe.begin, Order([], record=False))
    _write(session, ledger.LATCH, 0)
    time.sleep(_PAUSE_SECONDS)  # for the front end to notice
    session.complete([0], 1)


def _survives(session: Session) -> Iterator[str]:
    _write(session, ledger.LINGER_SECONDS, 0)
    try:
        if session.server.process.wait(_EXIT_SECONDS) == 0:
            yield "the server exited with 0"
    except subprocess.TimeoutExpired:
        yield f"the server was still there {_EXIT_SECONDS} s later"


def drill(session: Session, tape: list[int]) -> Iterator[Check]:
    """A fault on each rank after each count of tokens, in layers that take turns.

    One server meets them all: it is held short of its exit and revived, until the last.
    """
    _write(session, ledger.LINGER_SECONDS, 10 * _PATIENCE_SECONDS)
    layers = cycle(reversed(session.calls()[0]))
    for index, (rank, after) in enumerate(product(session.board.reports, AFTER)):
        if index:
            _revive(session)
        fault = Fault(rank, next(layers), BAD_EXPERT_ID)
        where = f"rank {rank}, after token {after}"
        faults = (f"{where}: {text}" for text in _mishandled(session, tape, fault, after))
        passed = f"{where}: named, held back, a retry refused, and unhealthy"
        yield (check := verdict("fault", faults, passed))
        if not check.ok:
            return
    yield verdict("exit", _survives(session), "the server ended with a status other than 0")
