import pytest

from dsv41_moe.adapter.settings import Settings, enabled, read_settings
from dsv41_moe.kernels.refusal import Refusal


def test_installed_means_on_with_automatic_choices():
    assert enabled({})
    assert read_settings({"PATH": "/bin"}) == Settings("auto", "auto", 1024)


@pytest.mark.parametrize("value", ["0", " 0 ", '"0"', "'false'", "OFF", "No", "0\r"])
def test_off_as_people_type_it(value):
    assert not enabled({"DSV41_MOE": value, "DSV41_MOE_PRECISION": "never read"})


@pytest.mark.parametrize("value", ["", "1", "True", "on", ' "yes" '])
def test_on_as_people_type_it(value):
    assert enabled({"DSV41_MOE": value})


def test_a_switch_that_is_neither_is_refused():
    with pytest.raises(Refusal, match="DSV41_MOE is 'disable'"):
        enabled({"DSV41_MOE": "disable"})


def test_values_as_people_type_them():
    environment = {
        "DSV41_MOE_PRECISION": ' "BF16"\r',
        "DSV41_MOE_BACKEND": "",
        "DSV41_MOE_SCRATCH_MB": "' 256 '",
    }
    assert read_settings(environment) == Settings("bf16", "auto", 256)


@pytest.mark.parametrize(
    ("name", "value", "required"),
    [
        ("DSV41_MOE_PRECISION", "fp16", "auto, fp8 or bf16"),
        ("DSV41_MOE_BACKEND", "marlin", "auto or reference"),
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
