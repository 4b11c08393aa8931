"""A process that answers other hosts' questions about the ledgers of its own.

A thread in a rank would wait for the interpreter's lock, which the engine may hold for long.
"""

import os
import signal
import subprocess
import sys
import threading
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any

import msgspec
from torch import distributed

from dsv41_moe.adapter.settings import WAY_BACK
from dsv41_moe.adapter.status.far import connect
from dsv41_moe.adapter.status.ledger import Address, Ledger
from dsv41_moe.adapter.status.report import Relay
from dsv41_moe.kernels.refusal import Refusal

_LONGEST_WAIT = timedelta(days=20)  # it must fit in 31 bits, in milliseconds
_TIMEOUT = timedelta(minutes=1)
_READY = b"dsv41-moe relay: ready\n"


@cache  # which keeps its input open
def start(relay: Relay, ledgers: tuple[Address, ...]) -> subprocess.Popen[bytes]:
    """It ends once its input is closed, which the end of this process does."""
    orders = msgspec.json.encode((relay, ledgers)).decode()
    process = subprocess.Popen(
        [sys.executable, "-m", __name__, orders],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={"TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ},  # or the store's end is a stack trace
    )
    if _READY not in (process.stdout or ()):
        process.communicate()
        raise Refusal(
            f"the relay of this host's fault words ended with status {process.returncode}",
            f"a process that can map its host's ledgers and reach {relay.host}:{relay.port}",
            f"see its error above, or {WAY_BACK}",
        )
    return process


def _end_with_input() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _wait(store: Any, key: str) -> None:
    while True:
        try:
            store.wait([key], _LONGEST_WAIT)
        except distributed.DistStoreError:
            continue
        except distributed.DistNetworkError:
            os._exit(0)  # the store has ended with the server
        return


def _answer(relay: Relay, ledgers: list[Ledger], seat: str) -> None:
    store = connect(relay.host, relay.port, _TIMEOUT)
    words = int(store.get(seat))
    for turn in count():
        _wait(store, question := f"{seat}/question/{turn}")
        for ledger in ledgers:
            ledger.fault()  # which latches it
        answer = {ledger.address.name: ledger.words[:words] for ledger in ledgers}
        store.set(f"{seat}/answer/{turn}", msgspec.msgpack.encode(answer))
        store.delete_key(question)
        store.delete_key(f"{seat}/answer/{turn - 1}")


def _serve(relay: Relay, addresses: list[Address]) -> None:
    ledgers = [Ledger.open(address) for address in addresses]
    store = connect(relay.host, relay.port, _TIMEOUT)
    store.set(f"{relay.name}/ready", b"")
    os.write(sys.stdout.fileno(), _READY)
    for number in count(1):
        _wait(store, seat := f"{relay.name}/{number}")
        threading.Thread(target=_answer, args=(relay, ledgers, seat), daemon=True).start()


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # a server that drains its requests still asks
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_input, daemon=True).start()
    _serve(*msgspec.json.decode(sys.argv[1], type=tuple[Relay, list[Address]]))
