"""The checks that come before any patch. Each returns what it found, or raises a refusal."""

import hashlib
import os
import re
from collections.abc import Callable
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from dsv41_moe.adapter.drift.build import kernels_fingerprint, verify_kernels
from dsv41_moe.adapter.drift.pin import Pin, built_in_pins, read_pin
from dsv41_moe.adapter.drift.target import Installed, Target
from dsv41_moe.adapter.settings import SWITCH, WAY_BACK, Settings
from dsv41_moe.kernels.refusal import Refusal

PLUGIN_NAME = "dsv41_moe"
_NAMED = 8
"""The most symbols that a refusal lists."""
_PIN_IT = f"run `dsv41-moe pin --out FILE` and set {SWITCH}_PIN=FILE"


def triton_version() -> str:
    try:
        import triton
    except ImportError as error:
        raise Refusal(
            f"Triton cannot be imported: {error}",
            "the Triton that comes with a CUDA build of torch",
            f"install it, or {WAY_BACK}",
        ) from None
    return str(triton.__version__)


def _listed(differences: list[str]) -> str:
    rest = len(differences) - _NAMED
    return "; ".join(differences[:_NAMED]) + (f"; and {rest} more" if rest > 0 else "")


class Inspection:
    def __init__(self, target: Target, settings: Settings) -> None:
        self.target, self.settings = target, settings
        self._pin_path = settings.pin
        self.findings: dict[str, str] = {}
        self.checks: dict[str, Callable[[], str]] = {
            "plugins": self._allowed,
            "kernels": verify_kernels,
            "pin": self._pinned,
            "drift": self._undrifted,
            "triton": self._triton,
        }
        """In order. Those after `pin` compare with it."""

    def verify(self) -> None:
        """Raise the refusal of the first check that fails. One that has passed is not run again."""
        for name, check in self.checks.items():
            self.findings[name] = self.findings.get(name) or check()

    def summary(self) -> str:
        self.verify()
        return f"{self.findings['pin']}; {self.findings['kernels']}"

    def identity(self) -> dict[str, str]:
        """What must be the same in each of a server's processes. A pin's path need not be."""
        symbols = hashlib.sha256(ascii(sorted(self._pin.symbols.items())).encode()).hexdigest()
        return {name: str(value) for name, value in self.settings.variables().items()} | {
            f"{SWITCH}_PIN": f"a pin of {self._pin.version} with the symbols {symbols[:12]}",
            "the plugin's version": version("dsv41-moe"),
            "the kernels' fingerprint": kernels_fingerprint(),
        }

    @cached_property
    def _installed(self) -> Installed:
        return Installed(self.target)

    @cached_property
    def _pin(self) -> Pin:
        installed, title = self._installed, self.target.title
        pins = [read_pin(Path(self._pin_path))] if self._pin_path else built_in_pins(self.target)
        if matching := [pin for pin in pins if pin.is_for(installed)]:
            return matching[-1]
        if self._pin_path:
            found = f"{self._pin_path} pins {pins[0].engine} {pins[0].release}"
            remedy = f"unset {SWITCH}_PIN"
        else:
            found = f"our pins are for {', '.join(str(pin.release) for pin in pins)}"
            remedy = "install one of those releases"
        differences = pins[-1].differences(installed) if pins else []
        raise Refusal(
            f"{title} is {installed.release}, and {found}"
            + (f". Since {pins[-1].version}: {_listed(differences)}" if differences else ""),
            "a pin for this build of the engine",
            f"{remedy}, {_PIN_IT}, or {WAY_BACK}",
        )

    def _allowed(self) -> str:
        variable = self.target.allow_list
        typed = os.environ.get(variable)
        if typed is None or (not typed and self.target.empty_list_allows_all):
            return f"{variable} is not set"
        if PLUGIN_NAME not in re.findall(r"[\w.]+", typed.lower().replace("-", "_")):
            raise Refusal(
                f"{variable} is {typed!r}, which leaves this plugin out",
                "the plugin either on or turned off by name, for a model with MXFP4 experts",
                f"add {PLUGIN_NAME} to {variable}, or {WAY_BACK}",
            )
        return f"{variable} names {PLUGIN_NAME}"

    def _pinned(self) -> str:
        source = f"the pin in {self._pin_path}" if self._pin_path else "a built-in pin"
        return f"{self.target.title} {self._pin.release} has {source}"

    def _undrifted(self) -> str:
        if differences := self._pin.differences(self._installed):
            raise Refusal(
                f"{self.target.title} {self._installed.release} has drifted from its pin: "
                + _listed(differences),
                "the source that was pinned",
                f"install the engine again, {_PIN_IT}, or {WAY_BACK}",
            )
        return f"{len(self._pin.symbols)} symbols are as pinned"

    def _triton(self) -> str:
        pin, release = self._pin, triton_version()
        if not pin.allows_triton(release):
            raise Refusal(
                f"Triton is {release}",
                f"a release that our kernels passed on: {pin.triton}",
                f"install one, {_PIN_IT} on a Hopper GPU, or {WAY_BACK}",
            )
        return f"Triton {release} is within {pin.triton}"
