"""A rank's counters and fault word, in memory that its device writes and its host's processes read.

The memory has no name in any file system, so it ends with the last process that maps it.
"""

import ctypes
import mmap
import os
from pathlib import Path
from typing import Self

import msgspec

MAX_LAYERS = 4096
FAULT, LATCH, LINGER_SECONDS = range(3)
"""Indices of int64 words. The device writes the low half of the first, and the host the others."""
_COUNTERS = 16
_BYTES = 8 * (_COUNTERS + 2 * MAX_LAYERS)
_DEFAULT_LINGER_SECONDS = 5
_MFD_CLOEXEC = 1


class Address(msgspec.Struct, frozen=True):
    process: int
    descriptor: int
    name: str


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
        return words[LATCH]
