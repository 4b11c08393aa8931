"""An engine as its files describe it. Nothing here imports the engine."""

import hashlib
import runpy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from dsv41_moe.adapter.drift import fingerprint
from dsv41_moe.adapter.settings import WAY_BACK
from dsv41_moe.kernels.refusal import Refusal


class Release(NamedTuple):
    version: str
    commit: str | None

    def __str__(self) -> str:
        return self.version + (f" (commit {self.commit})" if self.commit else "")


def _release(folder: Path) -> Release:
    """From the file of constants that an engine's build writes."""
    constants = runpy.run_path(str(folder / "_version.py"))
    commit = constants.get("__commit_id__")
    return Release(constants["__version__"], commit and commit.removeprefix("g"))


@dataclass(frozen=True)
class Target:
    """What the checks need to know of an engine."""

    package: str
    title: str
    allow_list: str
    """The variable that, if it is set, names the only plugins to load."""
    symbols: Mapping[str, Sequence[str]]
    """By module, the functions, classes and methods that we patch or rely on."""
    hooks: str
    """Names the function that gives the hooks on expert layers, from an Inspection."""
    serving_hooks: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """More such functions. Each applies in a process once it has imported one of these modules."""
    empty_list_allows_all: bool = False

    def dotted_names(self) -> list[str]:
        return [f"{module}.{name}" for module, names in self.symbols.items() for name in names]

    def folder(self) -> Path:
        """Where an import would find the engine."""
        spec = find_spec(self.package)
        if spec is None or spec.origin is None:
            raise Refusal(
                f"{self.title} is not installed",
                f"{self.title} in this Python",
                "install dsv41-moe into the Python that has your engine, choose another "
                f"--engine, or run `pip install '.[{self.package}]'` in a checkout of dsv41-moe",
            )
        return Path(spec.origin).parent


class Installed:
    """The engine that this Python would import."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._folder = target.folder()
        try:
            self.release = _release(self._folder)
            self._sources = {module: self._read(module) for module in target.symbols}
        except (OSError, LookupError, SyntaxError) as error:
            raise self._unreadable(repr(error)) from None

    def _read(self, module: str) -> bytes:
        stem = self._folder.parent.joinpath(*module.split("."))
        paths = (stem / "__init__.py", stem.with_suffix(".py"))
        return next((path.read_bytes() for path in paths if path.exists()), b"")

    def _unreadable(self, problem: str) -> Refusal:
        return Refusal(
            f"the source of {self.target.title} in {self._folder} cannot be read: {problem}",
            "source to check against a pin",
            f"install the engine again, or {WAY_BACK}",
        )

    def fingerprints(self) -> dict[str, str]:
        """By dotted name. A symbol that the engine lacks has no entry."""
        found: dict[str, str] = {}
        for module, symbols in self.target.symbols.items():
            try:
                named = fingerprint.of_symbols(self._sources[module], symbols)
            except (SyntaxError, ValueError) as error:
                raise self._unreadable(f"{module}: {error}") from None
            found |= {f"{module}.{name}": value for name, value in named.items()}
        return found

    def seal(self, fingerprints: Mapping[str, str]) -> str:
        """A digest of the files' bytes, of what we look for in them, and of these fingerprints.

        Parsing takes 0.3 s a process. Where a pin's seal still holds, it would find nothing new.
        """
        digest = hashlib.sha256(ascii((self.target.symbols, sorted(fingerprints.items()))).encode())
        for source in self._sources.values():
            digest.update(hashlib.sha256(source).digest())
        return digest.hexdigest()
