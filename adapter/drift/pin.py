"""A pin: the build of an engine that we were checked against."""

import re
from pathlib import Path
from typing import Literal

import msgspec
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dsv41_moe.adapter.drift import fingerprint
from dsv41_moe.adapter.drift.target import Installed, Release, Target
from dsv41_moe.adapter.files import read_json
from dsv41_moe.adapter.settings import SWITCH, WAY_BACK

_BUILT_IN = Path(__file__).with_name("pins")


class Pin(msgspec.Struct, frozen=True):
    format: Literal[1]
    engine: str
    version: str
    commit: str | None
    triton: str
    """The releases of Triton that our kernels passed on, as a version specifier."""
    symbols: dict[str, str]
    seal: str = ""

    def __post_init__(self) -> None:
        Version(self.version)
        if not SpecifierSet(self.triton):
            raise ValueError("its `triton` is empty")
        for name, digest in self.symbols.items():
            if not re.fullmatch("[0-9a-f]+", digest):
                raise ValueError(f"the fingerprint of {name!r} is {digest!r}")

    @property
    def release(self) -> Release:
        return Release(self.version, self.commit)

    def is_for(self, installed: Installed) -> bool:
        """Builds for other CUDA releases differ in their local label, and some have no commit."""
        version, commit = installed.release
        short, long = sorted((commit or "", self.commit or ""), key=len)
        return (
            self.engine == installed.target.package
            and Version(self.version.partition("+")[0]) == Version(version.partition("+")[0])
            and long.startswith(short)
        )

    def allows_triton(self, version: str) -> bool:
        return SpecifierSet(self.triton).contains(version, prereleases=True)

    def differences(self, installed: Installed) -> list[str]:
        """A phrase for each symbol that is not as it was pinned."""
        if self.seal == installed.seal(self.symbols):
            return []
        found, relied_on = installed.fingerprints(), installed.target.dotted_names()
        pinned = {k: v for k, v in self.symbols.items() if fingerprint.is_within(k, relied_on)}
        return [
            *(f"{name} is missing" for name in pinned if name not in found),
            *(
                f"{name} has changed"
                for name in pinned
                if found.get(name) not in (None, pinned[name])
            ),
            *(f"{name} is not in the pin" for name in found if name not in pinned),
        ]


def pin_of(installed: Installed, triton: str) -> Pin:
    """The pin that the installed engine would have. Whether it deserves one is not asked."""
    symbols = installed.fingerprints()
    package = installed.target.package
    return Pin(1, package, *installed.release, triton, symbols, installed.seal(symbols))


def read_pin(path: Path) -> Pin:
    return read_json(
        path,
        Pin,
        "a pin of format 1, as `dsv41-moe pin` writes it",
        f"correct {SWITCH}_PIN or unset it, or {WAY_BACK}",
    )


def built_in_pins(target: Target) -> list[Pin]:
    """Oldest first."""
    pins = map(read_pin, _BUILT_IN.glob(f"{target.package}-*.json"))
    return sorted(pins, key=lambda pin: Version(pin.version))
