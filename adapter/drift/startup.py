"""A process's way to the patch: from the engine's entry point, or from its first expert layer."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from copy import copy
from typing import Any

import torch
from torch.nn.modules import module as modules

from dsv41_moe.adapter.drift.patch import Patch
from dsv41_moe.adapter.settings import Settings, enabled, read_settings
from dsv41_moe.kernels.refusal import Refusal

logger = logging.getLogger(__name__)


class Startup:
    """Patches the engine once. If a check fails, it bars MXFP4 experts and leaves the engine be.

    It sees layers being built through torch, which no drift in the engine can hide them from.
    """

    def __init__(
        self,
        make_patch: Callable[[Settings], Patch],
        in_expert_layer: Callable[[type], bool],
        holds_mxfp4: Callable[[Any], bool],
    ) -> None:
        self._make_patch = make_patch
        self._in_expert_layer = in_expert_layer
        self._holds_mxfp4 = holds_mxfp4
        self._patch: Patch | None = None
        self._barred: Refusal | None = None
        self._watch = ExitStack()
        for register in (
            modules.register_module_buffer_registration_hook,
            modules.register_module_parameter_registration_hook,
            modules.register_module_module_registration_hook,
        ):
            self._watch.enter_context(register(self._on_registration))

    def from_entry_point(self) -> None:
        self._settle()
        if self._patch:
            self._watch.close()

    def _settle(self) -> None:
        """An engine may swallow what this raises, so the first expert layer raises it again."""
        if self._patch or self._barred or not enabled():
            return
        patch = self._make_patch(read_settings())
        try:
            patch.inspection.verify()
        except Refusal as refusal:
            self._barred = refusal
            logger.warning("dsv41-moe will refuse MXFP4 experts, since %s.", refusal.found)
        else:
            patch.apply()
            self._patch = patch

    def _on_registration(self, module: torch.nn.Module, _: str, value: object) -> None:
        if torch.compiler.is_compiling():
            return
        for part in (module, value):
            if self._in_expert_layer(type(part)):
                self._settle()
                if self._barred and self._holds_mxfp4(part):
                    raise copy(self._barred)
