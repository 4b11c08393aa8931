"""The JSON files that we read and keep."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec

from dsv41_moe.kernels.refusal import Refusal

MAX_BYTES = 16 << 20
FORMAT = 1
"""The newest of our own files' formats."""

_LOOKALIKES = {
    "version https://git-lfs": "it is a Git LFS pointer, which `git lfs pull` would replace",
    "<": "it is a page of HTML or XML, as a failed download leaves",
}
"""By how they start."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dsv41-moe"


def as_engine_takes(model: str) -> str:
    """A model's folder, though its config.json was named; or else its name on the hub."""
    path = Path(os.path.expanduser(model))
    return str(path.parent if path.is_file() else path) if path.exists() else model


def _read(path: Path) -> bytes:
    if path.is_symlink() and not path.exists():
        raise ValueError(f"it is a link to {path.readlink()}, which is missing")
    # A pipe that nobody writes to would keep a plain open waiting.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        os.set_blocking(file.fileno(), True)
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    return data


def _syntax(error: json.JSONDecodeError) -> str:
    if not (text := error.doc.strip()):
        return "it is empty"
    for start, problem in _LOOKALIKES.items():
        if text.startswith(start):
            return problem
    rest = error.doc[error.pos : error.pos + 12]
    place = f"line {error.lineno}, column {error.colno}"
    return f"it is not JSON from {rest!r} in {place}" if rest else f"it breaks off in {place}"


def parse_file[Content](
    path: Path, parse: Callable[[bytes], Content], required: str, remedy: str
) -> Content:
    """What `parse` makes of a JSON file's bytes, or a refusal that says what is wrong with it."""
    try:
        return parse(_read(path))
    except OSError as error:
        problem = error.strerror or str(error)
    except json.JSONDecodeError as error:
        problem = _syntax(error)
    except UnicodeDecodeError as error:
        problem = f"it is not text in {error.encoding.upper()}, from byte {error.start}"
    except RecursionError:
        problem = "it is nested too deeply"
    except (ValueError, msgspec.ValidationError) as error:
        problem = str(error)
    raise Refusal(f"{path} cannot be read: {problem:.300}", required, remedy)


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"it has the key {key!r} twice")
        values[key] = value
    return values


def read_json[Content](path: Path, kind: type[Content], required: str, remedy: str) -> Content:
    """One of our own files, as a `kind`."""

    def parse(data: bytes) -> Content:
        match content := json.loads(data, object_pairs_hook=_unambiguous):
            case {"format": int(number)} if number > FORMAT:
                raise ValueError(f"it is of format {number}, which needs a later dsv41-moe")
        return msgspec.convert(content, kind)

    return parse_file(path, parse, required, remedy)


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
