"""Every DSV41_MOE_* variable."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from dsv41_moe.kernels.refusal import Refusal

SWITCH = "DSV41_MOE"

_ON, _OFF = ("", "1", "true", "on", "yes"), ("0", "false", "off", "no")
# What Kubernetes sets in every pod for a service named dsv41-moe, or dsv41-moe-something.
_SERVICE_LINK = re.compile(r"_(PORT(_\d+_[A-Z]+(_[A-Z]+)?)?|SERVICE_HOST|SERVICE_PORT(_\w+)?)$")


class Settings(msgspec.Struct, frozen=True):
    """A field `name` is read from DSV41_MOE_NAME."""

    precision: Annotated[
        Literal["auto", "fp8", "bf16"], msgspec.Meta(description="auto, fp8 or bf16")
    ] = "auto"
    backend: Annotated[
        Literal["auto", "reference"], msgspec.Meta(description="auto or reference")
    ] = "auto"
    scratch_mb: Annotated[
        int, msgspec.Meta(ge=1, le=65536, description="a whole number of MiB from 1 to 65536")
    ] = 1024


def _cleaned(value: str) -> str:
    return value.strip().strip("'\"").strip().lower()


def enabled(environment: Mapping[str, str] = os.environ) -> bool:
    """Whether the plugin is on. This reads no other variable."""
    value = _cleaned(environment.get(SWITCH, ""))
    if value not in _ON + _OFF:
        raise Refusal(f"{SWITCH} is {environment[SWITCH]!r}", "1 or 0", "correct it or unset it")
    return value in _ON


def read_settings(environment: Mapping[str, str] = os.environ) -> Settings:
    """The settings, or a refusal that names the first variable that is misspelt or malformed."""
    fields = {f"{SWITCH}_{field.name.upper()}": field for field in msgspec.structs.fields(Settings)}
    values = {}
    for name in sorted(environment):
        value = _cleaned(environment[name])
        if not name.startswith(f"{SWITCH}_") or not value or _SERVICE_LINK.search(name):
            continue
        if name not in fields:
            (nearest,) = difflib.get_close_matches(name.upper(), fields, n=1, cutoff=0)
            raise Refusal(
                f"{name} is not a setting",
                f"one of {', '.join(fields)}",
                f"unset it, or spell it {nearest}",
            )
        field = fields[name]
        try:
            values[field.name] = msgspec.convert(value, field.type, strict=False)
        except msgspec.ValidationError:
            raise Refusal(
                f"{name} is {environment[name]!r}",
                field.type.__metadata__[0].description,
                "correct it or unset it",
            ) from None
    return Settings(**values)
