"""The start-up hook: when an engine is imported, import our plugin for it, or stop.

Engines skip their plugins in some processes, and swallow an error in importing one. Every Python
that has the package runs this file, so it imports only what Python has already loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

SWITCH = "DSV41_MOE"
OFF = ("0", "false", "off", "no")
PLUGINS = {"vllm": "dsv41_moe.adapter.vllm.plugin"}


def unquoted(value: str) -> str:
    """A variable's value, less the spaces and quotes that an env file leaves around it."""
    return value.strip().strip("'\"").strip()


def is_off() -> bool:
    return unquoted(os.environ.get(SWITCH, "")).lower() in OFF


def _watch(engine: str) -> None:
    if is_off():
        return
    try:
        __import__(PLUGINS[engine], fromlist=["watch"]).watch()
    except Exception as error:
        # Not an ImportError, which callers take to mean that the engine is not installed.
        raise RuntimeError(
            f"dsv41-moe refuses: its plugin for {engine} failed to import: {error!r}.\n"
            "  Required: a whole installation.\n"
            f"  Remedy: install it again, or set {SWITCH}=0 to serve on the engine's own kernels."
        ) from error


class Finder:
    """Finds an engine as the other finders would, and adds a step to loading it."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name not in PLUGINS:
            return None
        finders: list[Any] = sys.meta_path
        later = finders[finders.index(Finder) + 1 :]
        specs = (other.find_spec(name, None) for other in later if hasattr(other, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_watch(module: "ModuleType") -> None:
            execute(module)
            if module.__name__ == name:
                _watch(name)

        spec.loader.exec_module = execute_and_watch
        return spec  # type: ignore[no-any-return]


def install() -> None:
    """Python can run a .pth line twice."""
    if Finder not in sys.meta_path:
        sys.meta_path.insert(0, Finder)
