"""The verdict that a server would reach, ahead of a deploy. The engine is read, not imported."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import distribution
from typing import Literal

import _dsv41_moe_boot
import msgspec
import torch

from dsv41_moe.adapter.drift.inspection import Inspection
from dsv41_moe.adapter.drift.target import Target
from dsv41_moe.adapter.layer.claim import device_obstacle
from dsv41_moe.adapter.preflight.plan import Deployment, verify_deployment
from dsv41_moe.adapter.settings import SWITCH, WAY_BACK, Settings, enabled, read_settings
from dsv41_moe.kernels.refusal import Refusal

Status = Literal["passed", "failed", "warning", "skipped"]


class Check(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    ok: bool
    status: Status
    detail: str
    required: str | None = None
    remedy: str | None = None


class CheckResult(msgspec.Struct, frozen=True):
    ok: bool
    checks: list[Check]


def _attempt(name: str, check: Callable[[], str]) -> Check:
    try:
        return Check(name, True, "passed", check())
    except Refusal as refusal:
        return Check(name, False, "failed", refusal.found, refusal.required, refusal.remedy)


def _inspect(inspection: Inspection) -> Iterator[Check]:
    checks = iter(inspection.checks.items())
    for name, check in checks:
        yield (result := _attempt(name, check))
        if name == "pin" and not result.ok:
            break
    for name, _ in checks:
        yield Check(name, True, "skipped", "there is no pin to compare with")


def _hook() -> Check:
    if _dsv41_moe_boot.is_installed():
        return Check("hook", True, "passed", "the start-up hook is in place")
    folder = distribution("dsv41-moe").locate_file("")
    detail = (
        f"this Python did not run dsv41_moe.pth in {folder}, so a process that skips the engine's "
        "entry points would serve on stock kernels"
    )
    return Check("hook", True, "warning", detail, remedy="install into site-packages")


def _gpu(settings: Settings) -> Check:
    if settings.backend == "reference":
        return Check(
            "gpu", True, "warning", f"{SWITCH}_BACKEND asks for the slow reference backend"
        )
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not devices:
        return Check(
            "gpu", True, "skipped", "none is visible here, so run this again where you serve"
        )
    for found, required, remedy in filter(None, (device_obstacle(d, settings) for d in devices)):
        return Check("gpu", False, "failed", found, required, f"{remedy}, or {WAY_BACK}")
    return Check("gpu", True, "passed", ", ".join(map(torch.cuda.get_device_name, devices)))


def _model(deployment: Deployment, settings: Settings) -> str:
    planned = verify_deployment(deployment, settings).geometries
    return "it would be taken: " + "; ".join(plan.summary() for plan in planned)


def _settings() -> str:
    enabled()
    read_settings()
    return f"every {SWITCH} variable is well formed"


def _checks(target: Target, deployment: Deployment | None) -> Iterator[Check]:
    if _dsv41_moe_boot.is_off():
        detail = f"{SWITCH} turns the plugin off: the engine serves on its own kernels, unchecked"
        yield Check("settings", True, "warning", detail, remedy="unset it to turn the plugin on")
        return
    yield (first := _attempt("settings", _settings))
    if not first.ok:
        return
    settings = read_settings()
    yield from _inspect(Inspection(target, settings))
    yield _hook()
    yield _gpu(settings)
    if deployment:
        yield _attempt("model", partial(_model, deployment, settings))


def run_check(target: Target, deployment: Deployment | None) -> CheckResult:
    checks = list(_checks(target, deployment))
    return CheckResult(all(check.ok for check in checks), checks)
