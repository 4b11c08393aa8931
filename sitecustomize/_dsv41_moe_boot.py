"""The start-up hook: when an engine is imported, import our plugin for it, or stop.

Engines skip their plugins in some processes, and swallow an error in importing one. The finder in
dsv41_moe.pth calls this file, which lies outside the package so that it works if that is broken.
"""

import os
import re
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

SWITCH = "DSV41_MOE"
OFF = ("0", "0.0", "false", "f", "off", "no", "n", "disable", "disabled")
WAY_BACK = f"set {SWITCH}=0 to serve on the engine's own kernels"
"""The remedy that every refusal to serve has."""


def unquoted(value: str) -> str:
    """A variable's value, less the spaces, quotes and comments that an env file leaves in it."""
    uncommented = re.sub(r"""("[^"]*"|'[^']*')|(?:^|\s)#.*""", r"\1", value)
    return uncommented.strip().strip("'\"").strip()


def is_off(environment: Mapping[str, str] = os.environ) -> bool:
    """No punctuation around the word may stand in the way of a roll-back."""
    typed = unquoted(environment.get(SWITCH, "")).partition("#")[0]
    return " ".join(re.findall(r"\w+(?:\.\w+)?", typed.lower())) in OFF


def is_installed() -> bool:
    """Whether this Python ran dsv41_moe.pth."""
    return any(getattr(finder, "__name__", "") == "Dsv41MoeFinder" for finder in sys.meta_path)


def broken(engine: str, error: Exception) -> str:
    """The refusal of a plugin that cannot be imported, and so cannot word its own."""
    return (
        f"dsv41-moe refuses: its plugin for {engine} failed to import: {error!r}.\n"
        "  Required: a whole installation.\n"
        f"  Remedy: install it again, or {WAY_BACK}."
    )


def _watch(engine: str) -> None:
    if is_off():
        return
    try:
        import_module(f"dsv41_moe.adapter.{engine}.plugin").watch()
    except Exception as error:
        # Not an ImportError, which callers take to mean that the engine is not installed.
        raise RuntimeError(broken(engine, error)) from error


def find_with_step(
    finder: Any, name: str, path: Any, step: Callable[[], object]
) -> ModuleSpec | None:
    """Find a module as the finders after ours would, and add a step to loading it."""
    later = sys.meta_path[sys.meta_path.index(finder) + 1 :]
    specs = (other.find_spec(name, path) for other in later if hasattr(other, "find_spec"))
    spec = next(filter(None, specs), None)
    if spec is None or spec.loader is None:
        return None
    loader: Any = spec.loader
    execute = loader.exec_module

    def execute_and_step(module: ModuleType) -> None:
        execute(module)
        if module.__name__ == name:
            step()

    loader.exec_module = execute_and_step
    return spec


def find_engine(finder: Any, name: str) -> ModuleSpec | None:
    return find_with_step(finder, name, None, lambda: _watch(name))
