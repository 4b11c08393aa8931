"""A worker extension through which our commands ask each rank what it converted."""

from collections.abc import Callable
from typing import Any

import msgspec
import torch

from dsv41_moe.adapter.settings import enabled
from dsv41_moe.adapter.vllm import audit


class Reporter:
    get_model: Callable[[], torch.nn.Module]

    def dsv41_moe_report(self) -> Any:
        """This rank's ModelReport, or none if the plugin is turned off."""
        return msgspec.to_builtins(audit.report(self.get_model())) if enabled() else None
