import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsv41_moe.adapter.notation import Override, format_sizes, parse_sizes
from dsv41_moe.adapter.settings import Settings, enabled, read_settings
from dsv41_moe.kernels.refusal import Refusal


def test_installed_means_on_with_automatic_choices():
    assert enabled({})
    assert read_settings({"PATH": "/bin"}) == Settings(
        1, "auto", "auto", 2048, "", (), (), (), False
    )


@pytest.mark.parametrize("value", ["0", " 0 ", '"0"', "'false'", "OFF", "No", "0\r"])
def test_off_as_people_type_it(value):
    assert not enabled({"DSV41_MOE": value, "DSV41_MOE_PRECISION": "never read"})


@pytest.mark.parametrize("value", ["", "1", "True", "on", ' "yes" '])
def test_on_as_people_type_it(value):
    assert enabled({"DSV41_MOE": value})


def test_the_strict_level_as_people_type_it():
    assert [read_settings({"DSV41_MOE_STRICT": t}).strict for t in ("", " 0\r", '"2"')] == [1, 0, 2]
    with pytest.raises(Refusal, match="0, 1 or 2"):
        read_settings({"DSV41_MOE_STRICT": "3"})


def test_a_switch_that_is_neither_is_refused():
    with pytest.raises(Refusal, match="DSV41_MOE is 'maybe'"):
        enabled({"DSV41_MOE": "maybe"})


def test_lists_paths_and_flags_as_people_type_them():
    environment = {
        "DSV41_MOE_PIN": ' "/etc/Pins/vLLM nightly.json"\r',
        "DSV41_MOE_GRAPH_BS": "'1 - 3, 8,'",
        "DSV41_MOE_LADDER": "[512, 128]",
        "DSV41_MOE_PLAN_TABLE": "1-8 @K6 = T16, 9=Heur",
        "DSV41_MOE_TUNE": "On",
    }
    assert read_settings(environment) == Settings(
        pin="/etc/Pins/vLLM nightly.json",
        graph_bs=(1, 2, 3, 8),
        ladder=(128, 512),
        plan_table=(Override(1, 8, "t16", 6), Override(9, 9, "heur")),
        tune=True,
    )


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
        *(("LADDER", entry, "neither") for entry in ("4k", "1.5", "-3", "096", "9" * 30)),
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


def test_values_as_people_type_them():
    environment = {
        "DSV41_MOE_PRECISION": ' "BF16"\r',
        "DSV41_MOE_BACKEND": "",
        "DSV41_MOE_SCRATCH_MB": "' 256 '",
    }
    assert read_settings(environment) == Settings(1, "bf16", "auto", 256)


@pytest.mark.parametrize(
    ("name", "value", "required"),
    [
        ("DSV41_MOE_PRECISION", "fp16", "auto, fp8 or bf16"),
        ("DSV41_MOE_BACKEND", "marlin", "auto, mma or reference"),
        ("DSV41_MOE_TUNE", "maybe", "1 or 0"),
        *(("DSV41_MOE_SCRATCH_MB", size, "MiB from 1") for size in ("0", "1.5", "1G", "65537")),
    ],
)
def test_a_bad_value_is_named_with_what_would_do(name, value, required):
    with pytest.raises(Refusal) as caught:
        read_settings({name: value})
    assert caught.value.found == f"{name} is {value!r}"
    assert required in caught.value.required


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("PRECISON", "PRECISION"), ("SCRATCH", "SCRATCH_MB"), ("backend", "BACKEND")],
)
def test_an_unknown_name_gets_the_nearest_spelling(typed, meant):
    with pytest.raises(Refusal, match=f"spell it DSV41_MOE_{meant}"):
        read_settings({f"DSV41_MOE_{typed}": "1"})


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
