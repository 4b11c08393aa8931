"""Act on a module once someone else has imported it, so that no import changes its order."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from _dsv41_moe_boot import find_with_step


class _Finder(NamedTuple):
    name: str
    step: Callable[[], object]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return find_with_step(self, name, path, self.step) if name == self.name else None


def after_import(name: str, step: Callable[[], object]) -> None:
    if name in sys.modules:
        step()
    else:
        sys.meta_path.insert(0, _Finder(name, step))
