"""A rank's counters and fault word, in memory that its device writes and its host's processes read.

The memory has no name in any file system, so it ends with the last process that maps it.
"""

import ctypes
import mmap
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec

MAX_LAYERS = 4096
FAULT, LATCH, LINGER_SECONDS, _CLOSED = range(4)
"""Indices of int64 words. The device writes the low half of the first, and the host the others."""
_COUNTERS = 16
_CLOSURES = _COUNTERS + 2 * MAX_LAYERS
"""For each layer, its calls when it was closed and the fault that one more is, or 0 if it is open.
No tag from the word `_CLOSED` on is closed."""
_BYTES = 8 * (_CLOSURES + 2 * MAX_LAYERS)
_DEFAULT_LINGER_SECONDS = 5
_MFD_CLOEXEC = 1


class Address(msgspec.Struct, frozen=True):
    process: int
    descriptor: int
    name: str


def this_host() -> str:
    """The same in processes that can map one another's ledgers. A container is a host."""
    parts = [socket.gethostname(), str(os.geteuid())]
    with suppress(OSError):
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    return " ".join(parts)


def counters_at(tag: int) -> slice:
    """The words of a layer's calls and rows."""
    return slice(_COUNTERS + 2 * tag, _COUNTERS + 2 * tag + 2)


def _memfd(name: str) -> int:
    """From libc: a Python built against an old glibc, as conda's are, has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "memfd_create")
    return descriptor


class Ledger:
    def __init__(self, address: Address, descriptor: int) -> None:
        self.address = address
        self.words = memoryview(mmap.mmap(descriptor, _BYTES)).cast("q")

    @classmethod
    def create(cls) -> Self:
        name = f"dsv41-moe-{os.urandom(8).hex()}"
        descriptor = _memfd(name)
        os.ftruncate(descriptor, _BYTES)
        ledger = cls(Address(os.getpid(), descriptor, name), descriptor)
        ledger.words[LINGER_SECONDS] = _DEFAULT_LINGER_SECONDS
        return ledger

    @classmethod
    def open(cls, address: Address) -> Self:
        """Raises OSError unless its process is one of this host's and this user's."""
        link = Path(f"/proc/{address.process}/fd/{address.descriptor}")
        if not str(link.readlink()).startswith(f"/memfd:{address.name}"):
            raise FileNotFoundError(f"{link} is another file")
        with link.open("r+b") as file:
            return cls(address, file.fileno())

    def counts(self, tag: int) -> list[int]:
        return self.words[counters_at(tag)].tolist()

    def fault(self) -> int:
        """The first fault word that any process saw here, whether or not it was cleared since."""
        words = self.words
        if (word := words[FAULT]) and not words[LATCH]:
            words[LATCH] = word
        if words[_CLOSED] and not words[LATCH]:
            self._latch_calls_of_closed_layers()
        return words[LATCH]

    def close(self, tag: int, word: int) -> None:
        """From now on, a call of this layer is the fault `word`. The device must be idle."""
        words, at = self.words, _CLOSURES + 2 * tag
        if not words[at + 1]:
            words[at] = self.counts(tag)[0]
        words[at + 1] = word
        words[_CLOSED] = max(words[_CLOSED], tag + 1)

    def open_again(self, tag: int) -> None:
        """A call that came meanwhile stays a fault. The device must be idle."""
        self.fault()
        words = self.words
        words[_CLOSURES + 2 * tag + 1] = 0
        if not any(words[_CLOSURES + 1 : _CLOSURES + 2 * words[_CLOSED] : 2]):
            words[_CLOSED] = 0

    def _latch_calls_of_closed_layers(self) -> None:
        """The count is read first, since another process may open a layer and call it meanwhile."""
        words = self.words
        for tag in range(words[_CLOSED]):
            at = _CLOSURES + 2 * tag
            if words[_COUNTERS + 2 * tag] > words[at] and (word := words[at + 1]):
                words[LATCH] = word
                return
