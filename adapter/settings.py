"""Every DSV41_MOE_* variable."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from _dsv41_moe_boot import OFF, unquoted
from _dsv41_moe_boot import SWITCH as SWITCH
from _dsv41_moe_boot import WAY_BACK as WAY_BACK

from dsv41_moe.adapter import notation
from dsv41_moe.kernels.plans import Precision
from dsv41_moe.kernels.refusal import Refusal

_ON = ("1", "true", "on", "yes")
# What Kubernetes sets in every pod for a service named dsv41-moe, or dsv41-moe-something.
_SERVICE_LINK = re.compile(r"_(PORT(_\d+_[A-Z]+(_[A-Z]+)?)?|SERVICE_HOST|SERVICE_PORT(_\w+)?)$")


def _variable(field: str) -> str:
    return f"{SWITCH}_{field.upper()}"


def _flag(text: str) -> bool:
    if text.lower() not in _ON + OFF:
        raise ValueError
    return text.lower() in _ON


def _convert(kind: Any, text: str) -> Any:
    try:
        return msgspec.convert(text.lower(), kind, strict=False)
    except msgspec.ValidationError:
        raise ValueError from None


def _form(description: str, parse: Callable[[str], Any] | None = None, **bounds: Any) -> Any:
    return msgspec.Meta(description=description, extra={"parse": parse}, **bounds)


class Settings(msgspec.Struct, frozen=True):
    """A field `name` is read from DSV41_MOE_NAME. An empty path or list leaves it to us."""

    strict: Annotated[int, _form("0, 1 or 2", ge=0, le=2)] = 1
    precision: Annotated[Literal["auto", "fp8", "bf16"], _form("auto, fp8 or bf16")] = "auto"
    backend: Annotated[Literal["auto", "mma", "reference"], _form("auto, mma or reference")] = (
        "auto"
    )
    scratch_mb: Annotated[int, _form("a whole number of MiB from 1 to 65536", ge=1, le=65536)] = (
        2048
    )
    pin: Annotated[str, _form("a path", os.path.expanduser)] = ""
    graph_bs: Annotated[tuple[int, ...], _form(notation.SIZES, notation.parse_sizes)] = ()
    ladder: Annotated[tuple[int, ...], _form(notation.SIZES, notation.parse_sizes)] = ()
    plan_table: Annotated[
        tuple[notation.Override, ...], _form(notation.TABLE, notation.parse_table)
    ] = ()
    tune: Annotated[bool, _form("1 or 0", _flag)] = False

    def variables(self) -> dict[str, Any]:
        return {_variable(name): value for name, value in msgspec.structs.asdict(self).items()}

    def first_precision(self, trained_with_fp8: bool) -> Precision:
        """What a layer gets, unless its weights turn out not to fit it."""
        if self.precision != "auto":
            return self.precision
        return "fp8" if trained_with_fp8 else "bf16"


def parsed(name: str, typed: str, parse: Callable[[str], Any], required: str) -> Any:
    """The value that was typed for a variable or an option, or a refusal that quotes it."""
    try:
        return parse(unquoted(typed))
    except ValueError as error:
        found = f"{name} is {typed!r:.200}" + (f": {error!s:.200}" if error.args else "")
        raise Refusal(found, required, "correct it or unset it") from None


def enabled(environment: Mapping[str, str] = os.environ) -> bool:
    """Whether the plugin is on. This reads no other variable."""
    typed = environment.get(SWITCH, "")
    return not unquoted(typed) or bool(parsed(SWITCH, typed, _flag, "1 or 0"))


def read_settings(environment: Mapping[str, str] = os.environ) -> Settings:
    """The settings, or a refusal that names the first variable that is misspelt or malformed."""
    fields = {_variable(field.name): field for field in msgspec.structs.fields(Settings)}
    values = {}
    for name, typed in sorted(environment.items()):
        if not name.startswith(f"{SWITCH}_") or not unquoted(typed) or _SERVICE_LINK.search(name):
            continue
        if name not in fields:
            (nearest,) = difflib.get_close_matches(name.upper(), fields, n=1, cutoff=0)
            raise Refusal(
                f"{name} is not a setting",
                f"one of {', '.join(fields)}",
                f"unset it, or spell it {nearest}",
            )
        field = fields[name]
        (form,) = field.type.__metadata__
        parse = form.extra["parse"] or partial(_convert, field.type)
        values[field.name] = parsed(name, typed, parse, form.description)
    return Settings(**values)
