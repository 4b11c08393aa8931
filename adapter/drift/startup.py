"""A process's way to the patch: from the engine's entry point, or from its first expert layer."""

import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from copy import copy
from functools import partial
from pkgutil import resolve_name
from typing import Any

from dsv41_moe.adapter.drift.classes import in_expert_layer
from dsv41_moe.adapter.drift.imports import after_import
from dsv41_moe.adapter.drift.patch import Around, Function, Patch
from dsv41_moe.adapter.drift.target import Target
from dsv41_moe.adapter.settings import enabled, read_settings
from dsv41_moe.kernels.refusal import Refusal

logger = logging.getLogger(__name__)

_TORCH_MODULES = "torch.nn.modules.module"


class Startup:
    """Patches the engine once. If a check fails, it bars MXFP4 experts and leaves the engine be.

    It sees layers being built through torch, which no drift in the engine can hide them from.
    An engine may swallow what it raises, so each expert layer raises that again.
    """

    def __init__(self, target: Target, holds_mxfp4: Callable[[Any], bool]) -> None:
        self._target = target
        self._holds_mxfp4 = holds_mxfp4
        self._patch: Patch | None = None
        self._barred: Refusal | None = None
        self._strict = 1
        self._watch = ExitStack()
        after_import(_TORCH_MODULES, self._watch_torch)

    def check(self) -> None:
        """Raise a bad setting's refusal. Below level 2, only remember that of any other check."""
        if self._patch or self._barred or not enabled():
            return
        settings = read_settings()
        patch, self._strict = Patch(self._target, settings), settings.strict
        try:
            patch.inspection.verify()
        except Refusal as refusal:
            if self._strict == 2:
                raise
            self._barred = refusal
            fate = "refuse MXFP4 experts" if self._strict else "leave every layer to the engine"
            logger.warning("dsv41-moe will %s, since %s.", fate, refusal.found)
        else:
            self._patch = patch
            patch.apply_to_serving()

    def patch(self) -> bool:
        """Check and patch now. Returns whether this call put the patch in place."""
        fresh = self._settle()
        if self._patch:
            self._watch.close()
        return fresh

    def guard(self, module: str, method: str, concerns_mxfp4: Callable[..., bool]) -> None:
        """Check and patch ahead of the first call of a `Class.method` that torch cannot see."""

        def hook(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
            if self.patch():
                return resolve_name(f"{module}:{method}")(*args, **kwargs)
            self._refuse_if(partial(concerns_mxfp4, *args, **kwargs))
            return stock(*args, **kwargs)

        def install() -> None:
            owner, name = method.split(".")
            with suppress(AttributeError):  # drift, which the checks report from torch's hooks
                cls = getattr(sys.modules[module], owner)
                setattr(cls, name, Around(getattr(cls, name), hook))

        after_import(module, install)

    def _settle(self) -> bool:
        self.check()
        if not self._patch or self._patch.applied:
            return False
        self._patch.apply()
        return True

    def _refuse_if(self, mxfp4: Callable[[], bool]) -> None:
        if self._barred and self._strict and mxfp4():
            raise copy(self._barred)

    def _watch_torch(self) -> None:
        for kind in ("buffer", "parameter", "module"):
            register = getattr(
                sys.modules[_TORCH_MODULES], f"register_module_{kind}_registration_hook"
            )
            self._watch.enter_context(register(self._on_registration))

    def _on_registration(self, module: Any, _: str, value: Any) -> None:
        import torch

        if torch.compiler.is_compiling():
            return
        for part in (module, value):
            if in_expert_layer(self._target.package, part.__class__):
                self._settle()
                self._refuse_if(partial(self._holds_mxfp4, part))
