"""A small process that clears up after a command, even after one that was killed outright.

It runs as a script, on the standard library alone. Its argument is a folder, and its input is a
line with the id of any process group. Once that line or the command ends, it removes both.
"""

import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

INTERRUPTS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_SHARED_MEMORY = Path("/dev/shm")
_PATIENCE_SECONDS = 10


def _members(group: int) -> Iterator[Path]:
    """The folders in /proc of those that have not ended."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, _, its_group = (process / "stat").read_bytes().rpartition(b")")[2].split()[:3]
            if int(its_group) == group and state != b"Z":
                yield process


def _shared_inodes(process: Path) -> Iterator[int]:
    with suppress(OSError):
        for line in (process / "maps").read_bytes().splitlines():
            if bytes(_SHARED_MEMORY) in line:
                yield int(line.split()[4])


def _end(group: int, older: set[Path]) -> None:
    """An engine that is killed leaves its queues in shared memory, at hundreds of MB each."""
    mapped = {inode for process in _members(group) for inode in _shared_inodes(process)}
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while any(_members(group)) and time.monotonic() < deadline:
        time.sleep(0.01)
    for segment in set(_SHARED_MEMORY.glob("*")) - older:
        with suppress(OSError):
            if segment.stat().st_ino in mapped:
                segment.unlink()


def _watch(folder: str) -> None:
    for number in INTERRUPTS:  # a service manager signals every process
        signal.signal(number, signal.SIG_IGN)
    older = set(_SHARED_MEMORY.glob("*"))
    for group in sys.stdin.readline().split():
        _end(int(group), older)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _watch(sys.argv[1])
