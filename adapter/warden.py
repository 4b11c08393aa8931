"""A small process that clears up after a command, even after one that was killed outright.

It runs as a script, on the standard library alone. Its argument is a folder, and it may read the
id of a process group from its input. At an empty line or the input's end, it removes both.
"""

import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path
from select import select

INTERRUPTS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_SHARED_MEMORY = Path("/dev/shm")
_LOOK_SECONDS, _PATIENCE_SECONDS = 1, 10


def _members(group: int) -> Iterator[Path]:
    """The folders in /proc of those that have not ended."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, _, its_group = (process / "stat").read_bytes().rpartition(b")")[2].split()[:3]
            if int(its_group) == group and state != b"Z":
                yield process


def _shared_inodes(group: int) -> Iterator[int]:
    for process in _members(group):
        with suppress(OSError):
            for line in (process / "maps").read_bytes().splitlines():
                if bytes(_SHARED_MEMORY) in line:
                    yield int(line.split()[4])


def _segments() -> set[Path]:
    return set(_SHARED_MEMORY.glob("*"))


def _kill(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while any(_members(group)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _guard(group: int, older: set[Path]) -> None:
    """An engine that is killed leaves its queues in shared memory, at hundreds of MB each.

    It may kill itself, so they are noted as they appear.
    """
    seen, mapped = older, set[int]()
    while not select([sys.stdin], [], [], _LOOK_SECONDS)[0]:
        if (segments := _segments()) != seen:
            seen, mapped = segments, mapped.union(_shared_inodes(group))
    mapped.update(_shared_inodes(group))
    _kill(group)
    for segment in _segments() - older:
        with suppress(OSError):
            if segment.stat().st_ino in mapped:
                segment.unlink()


def _watch(folder: str) -> None:
    for number in INTERRUPTS:  # a service manager signals every process
        signal.signal(number, signal.SIG_IGN)
    older = _segments()
    if group := FileIO(0, closefd=False).readline().strip():  # unbuffered, for `select`
        _guard(int(group), older)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _watch(sys.argv[1])
