import re
from pathlib import Path

import msgspec
import pytest
from _dsv41_moe_boot import OFF, is_off
from hypothesis import given
from hypothesis import strategies as st

from dsv41_moe.adapter import files, notation
from dsv41_moe.adapter.bench.run import MAX_ROWS
from dsv41_moe.adapter.gates import tape
from dsv41_moe.adapter.notation import Override, format_sizes, parse_sizes
from dsv41_moe.adapter.planning import LADDER
from dsv41_moe.adapter.preflight.model import MAX_LAYERS
from dsv41_moe.adapter.settings import ON, UNSET, Settings, enabled, read_settings
from dsv41_moe.kernels.plans import geometry
from dsv41_moe.kernels.refusal import Refusal
from tests.adapter.cli.command import run

DELIVERIES = [
    "{}\r",
    " {}\t ",
    '"{}"\r',
    "'{}' ",
    "\"'{}'\"",
    "{} # it's for the test",
    '"{}"  # "why"\r',
    "# why\n{}\n",
]
"""A value as `docker --env-file`, systemd and YAML's block scalars pass it on."""
TYPED = {
    "STRICT": "2",
    "PRECISION": "BF16",
    "BACKEND": "mma",
    "SCRATCH_MB": "256",
    "PIN": "/etc/Pins/vLLM nightly#2.json",
    "GRAPH_BS": "1 - 3, 8,",
    "LADDER": "512,128",
    "PLAN_TABLE": "1-8 @K6 = T16, 9=Heur",
    "TUNE": "On",
}
TABLE = (Override(1, 8, "t16", 6), Override(9, 9, "heur"))
READ = Settings(2, "bf16", "mma", 256, TYPED["PIN"], (1, 2, 3, 8), (128, 512), TABLE, True)


def test_installed_means_on_with_automatic_choices():
    assert enabled({})
    assert read_settings({"PATH": "/bin"}) == Settings(
        1, "auto", "auto", 2048, "", (), (), (), False
    )


@pytest.mark.parametrize("form", [*DELIVERIES, "{}#why", "{};", '\\"{}\\"', "\u201c{}\u201d"])
def test_a_roll_back_however_it_arrives(form):
    for word in ("0", "0.0", "False", "OFF", "no", "N", "disabled"):
        environment = {"DSV41_MOE": form.format(word), "DSV41_MOE_PRECISION": "never read"}
        assert is_off(environment)
        assert not enabled(environment)


@pytest.mark.parametrize("form", DELIVERIES)
def test_every_setting_however_it_arrives(form):
    assert {f"DSV41_MOE_{name}" for name in TYPED} == set(READ.variables())
    assert read_settings({f"DSV41_MOE_{k}": form.format(v) for k, v in TYPED.items()}) == READ
    for word in ("1", "1.0", "True", "on", "y"):
        assert enabled({"DSV41_MOE": form.format(word)})


@pytest.mark.parametrize("value", ["", '""', " # later", "null", "~", "<nil>", "<no value>"])
def test_no_value_is_unset(value):
    environment = dict.fromkeys(["DSV41_MOE", *READ.variables()], value)
    assert enabled(environment)
    assert read_settings(environment) == Settings()


@pytest.mark.parametrize(
    ("field", "value", "read"),
    [
        ("strict", "false", 0),
        ("strict", "off", 0),
        ("strict", "true", 1),
        ("strict", "2.0", 2),
        ("tune", "1.0", True),
        ("scratch_mb", "4096.0", 4096),
        ("scratch_mb", "1e+04", 10_000),
        ("ladder", "[128 1e+06 1.048576e+06]", (128, 1_000_000, 1 << 20)),
        ("ladder", "[]", ()),
        ("graph_bs", "[1.0, 2, 4]", (1, 2, 4)),
        ("graph_bs", '"1-2", "4"', (1, 2, 4)),
        ("graph_bs", "- 1-2 # small\n- 4\n", (1, 2, 4)),
        ("graph_bs", "1,\r\n2\n4\n", (1, 2, 4)),
        ("plan_table", '["1-8@k6=t16","9=heur"]', TABLE),
        ("plan_table", "- 1-8@k6=t16\n- '9=heur'\n", TABLE),
        ("pin", '"/pins/a #2.json"', "/pins/a #2.json"),
        ("pin", "~/pin.json", str(Path.home() / "pin.json")),
    ],
)
def test_a_value_as_yaml_has_it(field, value, read):
    assert read_settings({f"DSV41_MOE_{field.upper()}": value}) == Settings(**{field: read})


@pytest.mark.parametrize("value", ["of", "None", "2", "0 1"])
def test_a_switch_that_is_neither_is_refused_with_the_way_back(value):
    with pytest.raises(Refusal, match=f"(?s)DSV41_MOE is '{value}'.*set DSV41_MOE=0"):
        enabled({"DSV41_MOE": value})


@pytest.mark.parametrize(
    ("name", "entry", "problem"),
    [
        ("PLAN_TABLE", "64-8=t16", "reversed"),
        ("PLAN_TABLE", "1-8=fastest", "unknown plan"),
        *(("PLAN_TABLE", e, "missing") for e in ("1-8", "1-8=", "=t16", "1-=t16", "1-8@k=t16")),
        ("GRAPH_BS", "8-1", "reversed"),
        ("GRAPH_BS", "0", "out of bounds"),
        ("GRAPH_BS", "1-1000000000", "out of bounds"),
        ("GRAPH_BS", "1-5000", "too many"),
        *(("LADDER", entry, "neither") for entry in ("4k", "1.5", "1.000", "-3", "096", "9" * 30)),
    ],
)
def test_a_bad_entry_is_quoted(name, entry, problem):
    before = "1=t1a" if name == "PLAN_TABLE" else "4"
    with pytest.raises(Refusal) as caught:
        read_settings({f"DSV41_MOE_{name}": f"{before},{entry}"})
    variable, reason = caught.value.found.split(": ")
    assert variable.startswith(f"DSV41_MOE_{name} is ")
    assert repr(entry) in reason
    assert problem in reason


@given(st.sets(st.integers(1, 60)))
def test_sizes_read_back_as_they_are_written(sizes):
    assert parse_sizes(format_sizes(sorted(sizes))) == tuple(sorted(sizes))


def test_a_folded_list_of_dashes_is_not_taken_for_a_range():
    with pytest.raises(ValueError, match="neither"):
        parse_sizes("- 1 - 8")


@pytest.mark.parametrize(
    ("name", "value", "required"),
    [
        ("DSV41_MOE_PRECISION", "fp16", "auto, fp8 or bf16"),
        ("DSV41_MOE_BACKEND", "marlin", "auto, mma or reference"),
        ("DSV41_MOE_TUNE", "maybe", "1 or 0"),
        *(("DSV41_MOE_SCRATCH_MB", size, "MiB from 1") for size in ("0", "2.000", "1G", "65537")),
        ("DSV41_MOE_STRICT", "3", "0, 1 or 2"),
    ],
)
def test_a_bad_value_is_named_with_what_would_do(name, value, required):
    with pytest.raises(Refusal) as caught:
        read_settings({name: value})
    assert caught.value.found.startswith(f"{name} is {value!r}")
    assert required in caught.value.required


@pytest.mark.parametrize(
    ("typed", "remedy"),
    [
        ("DSV41_MOE_PRECISON", "spell it DSV41_MOE_PRECISION"),
        ("DSV41_MOE_SCRATCH", "spell it DSV41_MOE_SCRATCH_MB"),
        ("DSV41_MOE_backend", "spell it DSV41_MOE_BACKEND"),
        ("dsv41-moe-tune", "spell it DSV41_MOE_TUNE"),
        ("dsv41_moe", "spell it DSV41_MOE"),
        ("\ufeffDSV41_MOE ", "spell it DSV41_MOE"),
        ("DSV41_MOE_DISABLE", "set DSV41_MOE=0 to serve on the engine's own kernels"),
        ("DSV41_MOE_ENABLED", "set DSV41_MOE=0 to serve on the engine's own kernels"),
    ],
)
def test_an_unknown_name_gets_the_nearest_spelling(typed, remedy):
    with pytest.raises(Refusal) as caught:
        read_settings({typed: "1"})
    assert caught.value.remedy == f"unset it, or {remedy}"


@pytest.mark.parametrize("service", ["DSV41_MOE", "DSV41_MOE_CANARY"])
def test_what_kubernetes_sets_for_a_service_of_our_name_is_ignored(service):
    links = [
        "SERVICE_HOST",
        "SERVICE_PORT",
        "SERVICE_PORT_HTTP",
        "PORT",
        "PORT_80_TCP",
        "PORT_80_TCP_ADDR",
    ]
    assert read_settings({f"{service}_{link}": "80" for link in links}) == Settings()


def documented(heading):
    """The cells of each row of the first table under a heading of the page, by its first cell."""
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    table = re.search(r"^(\|.*\n)+", page[page.index(f"# {heading}\n") :], re.MULTILINE)[0]
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:])
    return {name: cells for name, *cells in rows}


def literals(cell):
    return re.findall(r"`(.+?)`", cell)


def test_the_page_has_each_variable_with_its_default_and_its_values():
    rows = {name.strip("`"): cells for name, cells in documented("Settings").items()}
    assert rows.pop("DSV41_MOE")[:2] == ["`1`", "`0`, `1`"]
    fields = msgspec.inspect.type_info(Settings).fields
    assert set(rows) == set(READ.variables())
    for field in fields:
        default, values, _ = rows[name := f"DSV41_MOE_{field.name.upper()}"]
        assert read_settings({name: "".join(literals(default))}) == Settings()
        assert bool(literals(default)) == (field.default not in ("", ()))
        read = {getattr(read_settings({name: value}), field.name) for value in literals(values)}
        match getattr(field.type, "type", field.type):
            case msgspec.inspect.LiteralType(values=allowed):
                assert read == set(allowed)
            case msgspec.inspect.IntType(ge=least, le=most):
                assert (min(read), max(read)) == (least, most)
            case _:
                assert read - {field.default}
    assert format_sizes(LADDER) in literals(rows["DSV41_MOE_LADDER"][2])


def test_the_page_has_each_word():
    words = {name: tuple(literals(cell)) for name, (cell,) in documented("Spelling").items()}
    assert words == {"Off": OFF, "On": ON, "Unset": UNSET[1:]}


def test_the_page_has_each_limit():
    limits = {name: int(most) for name, (most,) in documented("Limits").items()}
    for option in [name for name in limits if name.startswith("`--")]:
        most, flag = limits.pop(option), option.strip("`")
        statuses = [run("plan", "/no/model", f"{flag}={n}").exit_code for n in (most, most + 1)]
        assert statuses == [1, 2], flag
    assert limits == {
        "A config, pin, tuned table or tape, in MiB": files.MAX_BYTES >> 20,
        "Sizes in a list, with its ranges written out": notation.MAX_ENTRIES,
        "Entries in a plan table or a tuned table": notation.MAX_ENTRIES,
        "A size in a list or in a config": notation.MAX_SIZE,
        "Layers in a config": MAX_LAYERS,
        "Experts of a layer, on a rank": geometry.MAX_EXPERTS,
        "Top-k": geometry.MAX_TOP_K,
        "Hidden or intermediate size, on a rank": geometry.MAX_WIDTH,
        "Tokens in a tape": tape.MAX_TOKENS,
        "A token's id": tape.MAX_ID,
        "Rows of a call in `bench`": MAX_ROWS,
    }
