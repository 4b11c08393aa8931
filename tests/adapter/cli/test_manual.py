"""docs/commands.md has every command, option, default and JSON key of the code, and no other."""

import re
from pkgutil import resolve_name

import msgspec
import pytest
from typer.main import get_command

from dsv41_moe.adapter.cli.app import app
from tests.paths import ROOT

COMMANDS = get_command(app).commands
RESULTS = {
    "check": "preflight.check:CheckResult",
    "plan": "preflight.plan:PlanResult",
    "status": "status.scrape:StatusResult",
    "pin": "preflight.pin:PinResult",
    "demo": "demo.run:DemoResult",
    "gate": "gates.gate:GateResult",
    "diff": "gates.diff:DiffResult",
    "bench": "bench.run:BenchResult",
    "bench MODEL": "bench.model:ModelResult",
    "tune": "bench.tune:TuneResult",
}
DESCRIBED_ELSEWHERE = ("receipt", "first_divergent", "beside_stock", "layers.key")


def sections(page):
    _, *parts = re.split(r"^## (.*)\n", (ROOT / "docs" / page).read_text(), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


PAGE = sections("commands.md")


def table(text, heading):
    """The cells of the one whose first column has this heading."""
    (rows,) = re.findall(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", text, flags=re.MULTILINE)
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows.splitlines()]


def options(command):
    return [each for each in COMMANDS[command].params if each.opts[0].startswith("--")]


def default(option):
    """As --help shows it."""
    if isinstance(option.show_default, str):
        return option.show_default
    if option.required or option.is_flag:
        return "required" if option.required else "off"
    return "none" if option.default in (None, "") else str(option.default)


def test_each_command_has_a_section_and_a_synopsis_with_its_own_options():
    assert {title for title in PAGE if title[0].islower()} == set(RESULTS)
    shown = {}
    for title in RESULTS:
        name, synopsis = re.search(r"```sh\ndsv41-moe (\w+)([^`]*)", PAGE[title]).groups()
        shown.setdefault(name, {"--engine", "--json"}).update(re.findall(r"--[\w-]+", synopsis))
    assert shown == {name: {each.opts[0] for each in options(name)} for name in COMMANDS}


def test_the_table_of_options_has_each_ones_commands_and_default():
    documented = {
        (command, option.strip("`"), value.strip("`").lower())
        for option, commands, value, _ in table(PAGE["Options"], "Option")
        for command in (COMMANDS if commands == "All" else commands.split(", "))
    }
    assert documented == {
        (name, each.opts[0], default(each)) for name in COMMANDS for each in options(name)
    }


def keys(kind, path=""):
    """The dotted path of each value in a type's JSON."""
    if path in DESCRIBED_ELSEWHERE:
        return {path}
    if isinstance(kind, msgspec.inspect.StructType):
        parts = [keys(each.type, f"{path}.{each.encode_name}".lstrip(".")) for each in kind.fields]
        return set().union(*parts)
    inner = [getattr(kind, name) for name in ("item_type", "value_type") if hasattr(kind, name)]
    nested = set().union(*(keys(each, path) for each in getattr(kind, "types", inner)))
    return nested - {path} or {path}


def documented_keys(text, heading):
    """After `a[].b`, `.c` stands for `a[].c`."""
    found = set()
    for cell, _ in table(text, heading):
        for name in re.findall(r"`([\w.]+)`", re.sub(r"\[\]|\.\*", "", cell)):
            if not name.startswith("."):
                parent = name.rpartition(".")[0]
            found.add(parent + name if name.startswith(".") else name)
    return found


def keys_of(result):
    return keys(msgspec.inspect.type_info(resolve_name(f"dsv41_moe.adapter.{result}")))


@pytest.mark.parametrize("title", RESULTS)
def test_a_commands_json_has_the_keys_of_its_table(title):
    assert documented_keys(PAGE[title], "JSON field") | {"ok"} == keys_of(RESULTS[title])


def test_a_receipt_has_the_keys_of_its_table():
    documented = documented_keys(sections("gates.md")["The gate"], "Field")
    assert documented == keys_of("gates.receipt:Receipt")
