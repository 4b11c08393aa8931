"""The results of `status`, `gate` and `diff`, as a person reads them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from dsv41_moe.adapter.cli.show import plain_console, print_table, printable, say
from dsv41_moe.adapter.notation import format_sizes
from dsv41_moe.adapter.settings import WAY_BACK
from dsv41_moe.kernels.faults import MEANINGS

if TYPE_CHECKING:
    from dsv41_moe.adapter.gates.diff import DiffResult
    from dsv41_moe.adapter.gates.gate import GateResult
    from dsv41_moe.adapter.status.scrape import LayerStatus, StatusResult


def _span(counts: Sequence[int]) -> str:
    return "-".join(map(str, sorted({min(counts), max(counts)})))


def _ranks(numbers: Sequence[int]) -> str:
    return f"{'ranks' if numbers[1:] else 'rank'} {format_sizes(numbers)}"


def _show_layers(result: "StatusResult") -> None:
    """The ranks on which a layer is in one state share a row."""
    alike: dict[tuple[object, ...], dict[int, LayerStatus]] = defaultdict(dict)
    for rank in result.ranks:
        for each in rank.layers:
            alike[each.name, each.backend, each.precision, each.reason, each.fault][rank.rank] = (
                each
            )
    rows, notes = [], []
    for group in alike.values():
        layer, *_ = layers = list(group.values())
        row = {"layer": layer.name, "ranks": format_sizes(group), "kernels": "the engine's"}
        where = f"{layer.name} on {_ranks(list(group))}"
        if layer.reason:
            notes.append(f"{where} is left to the engine: {layer.reason}.")
        else:
            row["kernels"] = f"{layer.backend}, {layer.precision}"
            row["calls"] = _span([each.calls for each in layers])
            row["rows"] = _span([each.rows for each in layers])
        if layer.fault:
            meaning = MEANINGS.get(layer.fault, "see the server's log")
            notes.append(f"{where} met fault {layer.fault}: {meaning}.")
        rows.append(row)
    print_table(rows, texts=3)
    for note in notes:
        say(printable(note))


def show_status(result: "StatusResult") -> None:
    _show_layers(result)
    alike = defaultdict(list)
    for rank in result.ranks:
        alike[rank.layers_converted, rank.layers_converted + rank.layers_declined].append(rank.rank)
    for (converted, total), ranks in alike.items():
        say(f"{_ranks(ranks).capitalize()}: {converted} of {total} expert layers converted")
    if result.ok:
        say("Passed.")
    elif any(rank.layers_converted for rank in result.ranks):
        say(
            "FAILED: a layer met a fault, which stops the server. Start it again. If the fault "
            f"returns, {WAY_BACK}."
        )
    else:
        say("FAILED: no layer is ours. `dsv41-moe check MODEL` gives the remedy.")


def show_gate(result: "GateResult") -> None:
    receipt = msgspec.json.format(msgspec.json.encode(result.receipt)).decode()
    plain_console().print(f"Receipt: {receipt}")
    for check in result.checks:
        say(check.detail, f"{check.name:<10}{'passed' if check.ok else 'FAILED':<8}")
    say("Not proved:")
    for gap in result.not_proved:
        say(f"{gap}.", "- ")
    say(
        "Passed. Keep the receipt, to compare it with that of the next release."
        if result.ok
        else "FAILED. Where values differ, `dsv41-moe diff` says whether the stage is ours or the "
        f"engine's. If it is ours, {WAY_BACK}."
    )


def show_diff(result: "DiffResult") -> None:
    rows = [
        {
            "layer": each.layer,
            "stage": each.stage + ("" if each.ok else " (FAILED)"),
            "differing": f"{each.differing} of {each.values}",
            "largest": f"{each.largest:.3g}",
            "error": f"{each.error:.2e}",
        }
        for each in result.stages
    ]
    print_table(rows, texts=2)
    first = result.first_divergent
    say(f"Position {result.position}, backend {result.backend}, against {result.against}.")
    say(f"First divergent: {f'{first.stage}, at {first.layer}' if first else 'none'}.")
    say(
        "Passed: on the same inputs, every stage of ours is within its bound."
        if result.ok
        else "FAILED: on the same inputs, a stage of ours is past its bound. Report it with the "
        f"output of --json, and meanwhile {WAY_BACK}."
    )
