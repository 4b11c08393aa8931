"""The results of `status`, `gate` and `diff`, as a person reads them."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import msgspec
from rich import box
from rich.table import Column, Table

from dsv41_moe.adapter.cli.show import plain_console

if TYPE_CHECKING:
    from dsv41_moe.adapter.gates.diff import DiffResult
    from dsv41_moe.adapter.gates.gate import GateResult
    from dsv41_moe.adapter.status.scrape import StatusResult

_WIDE_ENOUGH = 1000


def _print_table(
    texts: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """No cell is cut short, and none can steer the terminal."""
    columns = [*map(Column, texts), *(Column(text, justify="right") for text in numbers)]
    table, console = Table(*columns, box=box.SIMPLE_HEAD), plain_console()
    for row in rows:
        table.add_row(*("".join(filter(str.isprintable, str(cell))) for cell in row))
    console.width = _WIDE_ENOUGH
    console.print(table)


def show_status(result: "StatusResult") -> None:
    layers = [(rank.rank, layer) for rank in result.ranks for layer in rank.layers]
    rows = (
        (rank, each.name, f"the engine's: {each.reason}")
        if each.reason
        else (
            rank,
            each.name,
            f"{each.backend}, {each.precision}",
            each.calls,
            each.rows,
            each.fault,
        )
        for rank, each in layers
    )
    _print_table(("rank", "layer", "kernels"), ("calls", "rows", "fault"), rows)
    console = plain_console()
    for rank in result.ranks:
        total = rank.layers_converted + rank.layers_declined
        console.print(
            f"Rank {rank.rank}: {rank.layers_converted} of {total} expert layers converted"
        )
    if not result.ok:
        faulty = any(layer.fault for _, layer in layers)
        console.print("FAILED: " + ("a layer met a fault." if faulty else "no layer is ours."))


def show_gate(result: "GateResult") -> None:
    console = plain_console()
    console.print(f"Receipt: {msgspec.json.format(msgspec.json.encode(result.receipt)).decode()}")
    for check in result.checks:
        console.print(f"{check.name:<10}{'passed' if check.ok else 'FAILED':<8}{check.detail}")
    console.print("Not proved:", *(f"- {gap}." for gap in result.not_proved), sep="\n")
    console.print("Passed." if result.ok else "FAILED.")


def show_diff(result: "DiffResult") -> None:
    rows = (
        (
            each.layer,
            each.stage + ("" if each.ok else " (FAILED)"),
            f"{each.differing} of {each.values}",
            f"{each.largest:.3g}",
            f"{each.error:.2e}",
        )
        for each in result.stages
    )
    _print_table(("layer", "stage"), ("differing", "largest", "relative error"), rows)
    console, first = plain_console(), result.first_divergent
    console.print(
        f"Position {result.position}, backend {result.backend}, against {result.against}."
    )
    console.print(f"First divergent: {f'{first.stage}, at {first.layer}' if first else 'none'}.")
    console.print(
        "Passed: on the same inputs, every stage of ours is within its bound."
        if result.ok
        else "FAILED: on the same inputs, a stage of ours is past its bound."
    )
