"""Triton's cache, for a warm-up that meets files cut short or a folder that it cannot write."""

import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import triton
from triton.runtime.cache import FileCacheManager

# Of a 64-bit ELF header: the offsets of its two tables, and each one's entry size and count.
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH")


def _is_whole(path: Path) -> bool:
    """A loader follows an ELF file's offsets past its end, and its tables come last."""
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix in (".cubin", ".so"):
            data = path.read_bytes()
            segments, sections, *sizes = _ELF_TABLES.unpack_from(data)
            ends = segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]
            return data.startswith(b"\x7fELF") and max(ends) <= len(data)
        return path.exists()
    except (OSError, ValueError, struct.error):
        return False


@cache
def _spare_folder() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="dsv41-moe-")


class WaryCache(FileCacheManager):
    """To it a damaged file is a missing one, which Triton builds again."""

    def __init__(self, key: str) -> None:
        with suppress(OSError):  # it makes the entry's folder last
            super().__init__(key)

    def has_file(self, filename: str) -> bool:
        return _is_whole(Path(self.cache_dir, filename))

    def get_group(self, filename: str) -> dict[str, str] | None:
        group: dict[str, str] = super().get_group(filename) or {}
        usable = filename in group and any(name.endswith(".cubin") for name in group)
        return group if usable and all(map(_is_whole, map(Path, group.values()))) else None

    def put(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().put(*args, **kwargs)
        except OSError:
            self.cache_dir: str = str(Path(_spare_folder().name, self.key))
            return super().put(*args, **kwargs)


@contextmanager
def wary_cache() -> Iterator[None]:
    """A cache manager that the user has named stays."""
    with triton.knobs.cache.scope():
        triton.knobs.cache.manager_class = triton.knobs.cache.manager_class or WaryCache
        yield
