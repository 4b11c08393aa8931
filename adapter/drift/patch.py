"""Hooks around an engine's functions: checked first, applied as a whole, and undone at will."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import update_wrapper
from pkgutil import resolve_name
from types import MethodType
from typing import Any
from unittest import mock

from dsv41_moe.adapter.drift.inspection import Inspection
from dsv41_moe.adapter.drift.target import Target
from dsv41_moe.adapter.settings import WAY_BACK, Settings
from dsv41_moe.kernels.refusal import Refusal

Function = Callable[..., Any]
Hooks = Mapping[str, Function]
"""By dotted name. A hook is called with the engine's function, and then with its arguments."""


class Around:
    """Binds as a function does. Put around another of its kind, it takes that one's place."""

    def __init__(self, current: Function, hook: Function) -> None:
        self._stock: Function = current._stock if isinstance(current, Around) else current
        self._hook = hook
        update_wrapper(self, self._stock, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._hook(self._stock, *args, **kwargs)

    def __get__(self, instance: object, owner: type) -> Function:
        return self if instance is None else MethodType(self, instance)


class Patch:
    """The target's hooks are imported only once the checks have passed."""

    def __init__(self, target: Target, settings: Settings) -> None:
        self.inspection = Inspection(target, settings)
        self._settings = settings
        self._applied: ExitStack | None = None

    def apply(self) -> None:
        checked, target = self.inspection.summary(), self.inspection.target
        if self._applied:
            return
        with ExitStack() as stack:
            try:
                hooks: Hooks = resolve_name(target.hooks)(self._settings, checked)
                for symbol, hook in hooks.items():
                    stack.enter_context(mock.patch(symbol, Around(resolve_name(symbol), hook)))
            except Exception as error:
                raise Refusal(
                    f"its patch for {target.title} failed to load: {error!r}",
                    "a whole installation of the plugin and of the engine",
                    f"install them again, or {WAY_BACK}",
                ) from error
            self._applied = stack.pop_all()

    def undo(self) -> None:
        if self._applied:
            self._applied.close()
        self._applied = None


@contextmanager
def patched(target: Target, settings: Settings | None) -> Iterator[None]:
    """Layers that are built inside are ours under `settings`, or the engine's own if None."""
    with ExitStack() as stack:
        if settings is not None:
            patch = Patch(target, settings)
            patch.apply()
            stack.callback(patch.undo)
        yield
