"""The JSON files that we read and keep."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from dsv41_moe.kernels.refusal import Refusal

MAX_BYTES = 16 << 20


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dsv41-moe"


def read_json[Content](path: Path, kind: type[Content], required: str, remedy: str) -> Content:
    """The file's content as a `kind`, or a refusal that says what is wrong with it."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) <= MAX_BYTES:
            return msgspec.convert(json.loads(data), kind)
        problem = f"it is larger than {MAX_BYTES >> 20} MiB"
    except OSError as error:
        problem = error.strerror or str(error)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        problem = str(error)
    raise Refusal(f"{path} cannot be read: {problem}", required, remedy)


def write_json(path: Path, content: object) -> None:
    """Readers see the old file or the new one, and never a part."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(content)) + b"\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def require_out(out: Path, what: str) -> None:
    """Refuse an `--out` before the work that would fill it."""
    if not (os.path.isdir(out.parent) and os.access(out.parent, os.W_OK)):  # noqa: PTH112
        found = f"{out.parent} is not a folder that can be written to"
        raise Refusal(found, f"a place for the {what}", "choose another --out")
    if out.exists() and not out.is_file():
        raise Refusal(f"{out} exists, and is not a {what}", "a new file", "choose another --out")


def write_out(out: Path, content: object, what: str) -> None:
    try:
        write_json(out, content)
    except OSError as error:
        found = f"{out} cannot be written: {error}"
        raise Refusal(found, f"a place for the {what}", "choose another --out") from None


def keep_latest[Content](results: Iterable[Content], out: Path | None) -> Content:
    """The last result. Each is written as it comes, so a run that is cut short leaves its own."""
    if out:
        require_out(out, "result")
    for result in results:
        if out:
            write_out(out, result, "result")
    return result
