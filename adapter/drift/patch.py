"""Hooks around an engine's functions: checked first, applied as a whole, and undone at will."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial, reduce, update_wrapper
from pkgutil import resolve_name
from types import MethodType
from typing import Any
from unittest import mock

from dsv41_moe.adapter.drift.imports import after_import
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


def _drop_copies(base: type, name: str, method: Function) -> None:
    """Ray wraps each method that an actor's class inherits, and such a copy would hide a hook."""
    subclass: type
    for subclass in base.__subclasses__():
        if name in vars(subclass) and inspect.unwrap(vars(subclass)[name]) is method:
            delattr(subclass, name)
        _drop_copies(subclass, name, method)


def _around(symbol: str, hook: Function) -> AbstractContextManager[object]:
    """A `module:name` is found even while the module's import has yet to return."""
    module, colon, path = symbol.partition(":")
    if not colon:
        return mock.patch(symbol, Around(resolve_name(symbol), hook))
    *owners, name = path.split(".")
    owner = reduce(getattr, owners, sys.modules[module])
    if isinstance(owner, type):
        _drop_copies(owner, name, inspect.unwrap(getattr(owner, name)))
    return mock.patch.object(owner, name, Around(getattr(owner, name), hook))


class Patch:
    """The target's hooks are imported only once the checks have passed."""

    def __init__(self, target: Target, settings: Settings) -> None:
        self.inspection = Inspection(target, settings)
        self._applied: ExitStack | None = None

    @property
    def applied(self) -> bool:
        return self._applied is not None

    @contextmanager
    def _loading(self) -> Iterator[None]:
        self.inspection.verify()
        try:
            yield
        except Exception as error:
            raise Refusal(
                f"its patch for {self.inspection.target.title} failed to load: {error!r}",
                "a whole installation of the plugin and of the engine",
                f"install them again, or {WAY_BACK}",
            ) from error

    def apply(self) -> None:
        """Hook the expert layers."""
        if self._applied:
            return
        with self._loading(), ExitStack() as stack:
            hooks: Hooks = resolve_name(self.inspection.target.hooks)(self.inspection)
            for symbol, hook in hooks.items():
                stack.enter_context(_around(symbol, hook))
            self._applied = stack.pop_all()

    def undo(self) -> None:
        if self._applied:
            self._applied.close()
        self._applied = None

    def apply_to_serving(self) -> None:
        """Hook the engine's other parts for good, each as this process imports it, if it does."""
        for source, modules in self.inspection.target.serving_hooks.items():
            hooks = cache(partial(self._hooks_from, source))
            for module in modules:
                after_import(module, partial(self._hook_module, module, hooks))

    def _hooks_from(self, source: str) -> Hooks:
        hooks: Hooks = resolve_name(source)(self.inspection)
        return hooks

    def _hook_module(self, module: str, hooks: Callable[[], Hooks]) -> None:
        with self._loading():
            for symbol, hook in hooks().items():
                if symbol.startswith(f"{module}:"):
                    _around(symbol, hook).__enter__()


@contextmanager
def patched(target: Target, settings: Settings | None) -> Iterator[None]:
    """Layers that are built inside are ours under `settings`, or the engine's own if None."""
    with ExitStack() as stack:
        if settings is not None:
            patch = Patch(target, settings)
            patch.apply()
            stack.callback(patch.undo)
        yield
