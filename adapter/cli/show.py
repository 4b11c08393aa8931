"""Results as a person reads them."""

import shlex
from typing import TYPE_CHECKING

from rich.console import Console

from dsv41_moe.adapter.notation import format_sizes
from dsv41_moe.adapter.settings import SWITCH

if TYPE_CHECKING:
    from dsv41_moe.adapter.demo.run import DemoResult
    from dsv41_moe.adapter.preflight.check import CheckResult
    from dsv41_moe.adapter.preflight.pin import PinResult
    from dsv41_moe.adapter.preflight.plan import PlanResult


def plain_console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def show_demo(result: "DemoResult") -> None:
    console = plain_console()
    console.print(result.summary)
    if result.text is not None:
        console.print(f"prompt:       {result.prompt!r}\ntext:         {result.text!r}")
    console.print(
        f"{result.engine + ':':<14}{result.tokens}\ntransformers: {result.expected_tokens}"
    )
    console.print("Passed." if result.ok else "FAILED: the tokens differ, or a layer is not ours.")


def show_check(result: "CheckResult") -> None:
    console = plain_console()
    for check in result.checks:
        status = check.status if check.ok else check.status.upper()
        console.print(f"{check.name:<9}{status:<9}{check.detail}")
        for label, text in (("Required", check.required), ("Remedy", check.remedy)):
            if text:
                console.print(f"{'':<18}{label}: {text}.")
    console.print("Passed." if result.ok else "FAILED.")


def show_pin(result: "PinResult") -> None:
    console = plain_console()
    for probe in result.probes:
        console.print(f"{probe}: {probe.precision}, error {probe.error:.2%}")
    console.print(f"{len(result.differences)} symbols differ from the newest built-in pin.")
    console.print(
        f"Pinned {result.engine} {result.version} with Triton {result.triton}. "
        f"Serve with {SWITCH}_PIN={shlex.quote(result.path)}"
    )


def show_plan(result: "PlanResult") -> None:
    console = plain_console()
    for plan in result.geometries:
        console.print(f"{plan.role}: {plan.summary()}")
        for label, text in (
            ("capacities", format_sizes(plan.capacities)),
            ("launch limit", f"{plan.launch_limit} rows"),
            ("plans", plan.table() + (", with a shipped table" if plan.shipped_table else "")),
            *(("note", warning) for warning in plan.warnings()),
        ):
            console.print(f"  {label:<14}{text}")
    console.print(f"Scratch on each device: {-(-result.scratch_bytes >> 20)} MiB")
