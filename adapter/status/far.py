"""Copies of other hosts' ledgers, which follow the answers of those hosts' relays.

Questions and answers are numbered keys in the store that torch.distributed runs for the engine.
Its queues would not do: they wake a client for a queue that it no longer waits for.
"""

import threading
import time
from contextlib import suppress
from datetime import timedelta
from itertools import count
from typing import Any

import msgspec

from dsv41_moe.adapter.status.ledger import LATCH, LINGER_SECONDS, Ledger
from dsv41_moe.adapter.status.report import Relay

UNREADABLE = 255
"""The fault code of a rank whose host does not answer. No kernel sets it."""
ANSWER_SECONDS = 30.0
POLL_SECONDS = 0.05
_START = timedelta(minutes=10)
_FAULT_WORDS = LINGER_SECONDS + 1


def connect(host: str, port: int, timeout: timedelta) -> Any:
    """A connection of its own: one that waits for a key holds up all others who share it."""
    from torch import distributed  # which a reader of metrics does without

    store = distributed.TCPStore(host, port, timeout=timeout, wait_for_workers=False)  # type: ignore[attr-defined]
    return distributed.PrefixStore("dsv41_moe/relays", store)  # type: ignore[attr-defined]


class _Line:
    """To the relays of one store. Each of SGLang's replicas has its own."""

    def __init__(self, host: str, port: int) -> None:
        self._address = host, port
        self.copies: dict[str, dict[str, Ledger]] = {}
        """By the name of a relay, and of a ledger."""
        self._store: Any = None
        self._seats: dict[str, str] = {}
        self._turns = count()
        self._answers: dict[str, str] = {}

    def _take_seats(self, words: int) -> None:
        """A relay has a thread for each seat, which sends that many words of each ledger."""
        store = connect(*self._address, timedelta(seconds=ANSWER_SECONDS))
        for relay in self.copies:
            store.wait([f"{relay}/ready"], _START)
            self._seats[relay] = f"{relay}/{store.add(f'{relay}/seats', 1)}"
            store.set(self._seats[relay], str(words))
        self._store = store

    def exchange(self, words: int) -> None:
        if self._store is None:
            self._take_seats(words)
        turn, seats = next(self._turns), self._seats
        self._answers = {relay: f"{seat}/answer/{turn}" for relay, seat in seats.items()}
        questions = [f"{seat}/question/{turn}" for seat in seats.values()]
        self._store.multi_set(questions, [""] * len(questions))
        answers = self._store.multi_get([*self._answers.values()])
        for copies, answer in zip(self.copies.values(), answers, strict=True):
            ledgers = msgspec.msgpack.decode(answer)
            for name, copy in copies.items():
                copy.words[:words] = memoryview(ledgers[name]).cast("q")

    def silent(self) -> list[Ledger]:
        """After an exchange that failed. It is all of them if the store does not tell which."""
        relays = []
        with suppress(RuntimeError):
            relays = [relay for relay, key in self._answers.items() if not self._store.check([key])]
        return [copy for relay in relays or self.copies for copy in self.copies[relay].values()]


class Far:
    """A process either asks, or follows."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str, int], _Line] = {}
        self._words = _FAULT_WORDS
        self._stop = threading.Event()
        self._follower = threading.Thread(target=self._follow, name="dsv41-moe hosts", daemon=True)

    def __bool__(self) -> bool:
        return bool(self._lines)

    def copy(self, relay: Relay, name: str, words: int) -> Ledger:
        """The copy of the ledger with this name, which uses its first `words`."""
        self._words = max(self._words, words)
        line = self._lines.setdefault((relay.host, relay.port), _Line(relay.host, relay.port))
        copy = line.copies.setdefault(relay.name, {})[name] = Ledger.create()
        return copy

    def ask(self) -> None:
        """Bring the fault words up to this moment. A host that does not answer has a fault."""
        if silent := self._exchange(_FAULT_WORDS):
            self._give_up(silent)

    def follow(self) -> None:
        """Keep the counters and the fault words up from a thread."""
        self._follower.start()

    def stop(self) -> None:
        """A thread that comes back from torch while Python ends would abort the process."""
        self._stop.set()
        if self._follower is not threading.current_thread():
            self._follower.join(1)

    def _follow(self) -> None:
        began = time.monotonic()
        while not (silent := self._exchange(self._words)):
            if self._stop.wait(POLL_SECONDS):
                return
            began = time.monotonic()
        # In an orderly shutdown the store ends shortly before this process, and that is no fault.
        if not self._stop.wait(began + ANSWER_SECONDS - time.monotonic()):
            self._give_up(silent)

    def _exchange(self, words: int) -> list[Ledger]:
        """Returns the copies that it could not bring up."""
        for line in self._lines.values():
            try:
                line.exchange(words)
            except RuntimeError:
                return line.silent()
        return []

    def _give_up(self, silent: list[Ledger]) -> None:
        """For good. A host that has ended after a fault must not hide that fault."""
        hosts = (copies for line in self._lines.values() for copies in line.copies.values())
        if not any(copy.fault() for copies in hosts for copy in copies.values()):
            for copy in silent:
                copy.words[LATCH] = UNREADABLE
        self._lines = {}
