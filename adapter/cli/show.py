"""Results as a person reads them."""

import shlex
from collections.abc import Mapping, Sequence
from itertools import groupby
from textwrap import TextWrapper
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table

from dsv41_moe.adapter.notation import format_sizes
from dsv41_moe.adapter.settings import SWITCH, WAY_BACK

if TYPE_CHECKING:
    from dsv41_moe.adapter.demo.run import DemoResult
    from dsv41_moe.adapter.preflight.check import CheckResult
    from dsv41_moe.adapter.preflight.pin import PinResult
    from dsv41_moe.adapter.preflight.plan import PlanResult
    from dsv41_moe.adapter.preflight.probe import Probe

_WIDE_ENOUGH = 1000
_SYMBOLS_SHOWN = 8


def plain_console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str, label: str = "") -> None:
    """In a terminal the text wraps between words, clear of its label. In a pipe it is one line."""
    console, indent = plain_console(), " " * len(label)
    words = TextWrapper(
        console.width, label, indent, break_long_words=False, break_on_hyphens=False
    )
    console.print(words.fill(text) if console.is_terminal else label + text)


def printable(text: object) -> str:
    """What cannot steer a terminal."""
    return "".join(filter(str.isprintable, str(text)))


def print_table(rows: Sequence[Mapping[str, object]], texts: int = 0) -> None:
    """The first `texts` columns are aligned left. No cell is cut short, in any terminal."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    columns = (
        Column(heading, justify="left" if index < texts else "right")
        for index, heading in enumerate(headings)
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(printable(row.get(heading, "-")) for heading in headings))
    console = plain_console()
    console.width = _WIDE_ENOUGH
    console.print(table)


def show_demo(result: "DemoResult") -> None:
    say(result.summary)
    if result.text is not None:
        say(repr(result.prompt), "prompt:       ")
        say(repr(result.text), "text:         ")
    say(str(result.tokens), f"{result.engine + ':':<14}")
    say(str(result.expected_tokens), "transformers: ")
    say(
        "Passed. For a model of your own, run `dsv41-moe check MODEL`."
        if result.ok
        else "FAILED: the tokens differ, or a layer is not ours. `dsv41-moe diff` finds where "
        f"values part. Until that is mended, {WAY_BACK}."
    )


def show_check(result: "CheckResult") -> None:
    for check in result.checks:
        status = check.status if check.ok else check.status.upper()
        say(check.detail, f"{check.name:<9}{status:<9}")
        for label, text in (("Required", check.required), ("Remedy", check.remedy)):
            if text:
                say(f"{label}: {text}.", " " * 18)
    names = {check.name for check in result.checks}
    if not result.ok:
        say("FAILED. Follow each remedy above, and run this again.")
    elif "model" in names:
        say("Passed. Start the server as usual, and then run `dsv41-moe status`.")
    elif "pin" in names:
        say("Passed. To check a model too, run `dsv41-moe check MODEL --tp N`.")
    else:
        say("Passed, with nothing checked.")


def show_pin(result: "PinResult") -> None:
    for family, probes in groupby(sorted(result.probes, key=_kind), _kind):
        errors = [probe.error for probe in probes]
        say(f"{len(errors)} probes passed, with an error of at most {max(errors):.2%}", family)
    say(f"Differences from the newest built-in pin: {len(result.differences) or 'none'}")
    for difference in result.differences[:_SYMBOLS_SHOWN]:
        say(difference, "  ")
    if result.differences[_SYMBOLS_SHOWN:]:
        say("and more, which --json lists", "  ")
    say(f"Pinned {result.engine} {result.version} with Triton {result.triton}.")
    say("Set this wherever you serve, and then prove it with `dsv41-moe gate`:")
    plain_console().print(f"  {SWITCH}_PIN={shlex.quote(result.path)}")


def _kind(probe: "Probe") -> str:
    return f"{f'{probe.family}, {probe.precision}, {probe.device}':<24}"


def show_plan(result: "PlanResult") -> None:
    for plan in result.geometries:
        say(plan.summary(), f"{plan.role}: ")
        for label, text in (
            ("capacities", format_sizes(plan.capacities)),
            ("launch limit", f"{plan.launch_limit} rows"),
            ("plans", plan.table() + (", with a shipped table" if plan.shipped_table else "")),
            *(("note", warning) for warning in plan.warnings()),
        ):
            say(text, f"  {label:<14}")
    say(f"Scratch on each device: {-(-result.scratch_bytes >> 20)} MiB")
