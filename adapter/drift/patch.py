"""Hooks around an engine's functions: checked first, applied as a whole, and undone at will."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pkgutil import resolve_name
from types import MethodType
from typing import Any
from unittest import mock

from dsv41_moe.adapter.drift.inspection import Inspection
from dsv41_moe.adapter.settings import WAY_BACK
from dsv41_moe.kernels.refusal import Refusal

Function = Callable[..., Any]
Hooks = Mapping[str, Function]
"""By dotted name. A hook is called with the engine's function, and then with its arguments."""


class _Around:
    """Binds as a function does. Put around another of its kind, it takes that one's place."""

    def __init__(self, current: Function, hook: Function) -> None:
        self._stock: Function = current._stock if isinstance(current, _Around) else current
        self._hook = hook

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._hook(self._stock, *args, **kwargs)

    def __get__(self, instance: object, owner: type) -> Function:
        return self if instance is None else MethodType(self, instance)


class Patch:
    """`hooks` is called only once the checks have passed, so it may import the engine freely."""

    def __init__(self, inspection: Inspection, hooks: Callable[[], Hooks]) -> None:
        self.inspection = inspection
        self._hooks = hooks
        self._applied: ExitStack | None = None

    def apply(self) -> None:
        self.inspection.verify()
        if self._applied:
            return
        with ExitStack() as stack:
            try:
                for symbol, hook in self._hooks().items():
                    stack.enter_context(mock.patch(symbol, _Around(resolve_name(symbol), hook)))
            except Exception as error:
                raise Refusal(
                    f"its patch for {self.inspection.target.title} failed to load: {error!r}",
                    "a whole installation of the plugin and of the engine",
                    f"install them again, or {WAY_BACK}",
                ) from error
            self._applied = stack.pop_all()

    def undo(self) -> None:
        if self._applied:
            self._applied.close()
        self._applied = None
