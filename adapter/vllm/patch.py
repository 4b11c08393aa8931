"""The patch for vLLM. Nothing of vLLM is imported until its checks have passed."""

from dsv41_moe.adapter.drift.inspection import Inspection
from dsv41_moe.adapter.drift.patch import Hooks, Patch
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.vllm.target import VLLM


def make_patch(settings: Settings) -> Patch:
    inspection = Inspection(VLLM, settings)

    def load() -> Hooks:
        from dsv41_moe.adapter.vllm.hooks import hooks

        return hooks(settings, inspection.summary())

    return Patch(inspection, load)
