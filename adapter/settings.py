"""Every DSV41_MOE_* variable."""

import difflib
import os
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from _dsv41_moe_boot import OFF, is_off, unquoted
from _dsv41_moe_boot import SWITCH as SWITCH
from _dsv41_moe_boot import WAY_BACK as WAY_BACK

from dsv41_moe.adapter import notation
from dsv41_moe.kernels.plans import Precision
from dsv41_moe.kernels.refusal import Refusal

ON = ("1", "1.0", "true", "t", "on", "yes", "y", "enable", "enabled")
UNSET = ("", "null", "~", "<nil>", "<no value>")
"""As YAML and Helm write that there is no value."""
# What Kubernetes sets in every pod for a service named dsv41-moe, or dsv41-moe-something.
_SERVICE_LINK = re.compile(r"_(PORT(_\d+_[A-Z]+(_[A-Z]+)?)?|SERVICE_HOST|SERVICE_PORT(_\w+)?)$")


def _variable(field: str) -> str:
    return f"{SWITCH}_{field.upper()}"


def _flag(text: str) -> bool:
    if text.lower() not in ON + OFF:
        raise ValueError
    return text.lower() in ON


def _level(text: str) -> int:
    return int(_flag(text)) if text.lower() in ON + OFF else notation.parse_whole(text)


def _form(description: str, parse: Callable[[str], Any] = str.lower, **bounds: Any) -> Any:
    return msgspec.Meta(description=description, extra={"parse": parse}, **bounds)


class Settings(msgspec.Struct, frozen=True):
    """A field `name` is read from DSV41_MOE_NAME. An empty path or list leaves it to us."""

    strict: Annotated[int, _form("0, 1 or 2", _level, ge=0, le=2)] = 1
    precision: Annotated[Literal["auto", "fp8", "bf16"], _form("auto, fp8 or bf16")] = "auto"
    backend: Annotated[Literal["auto", "mma", "reference"], _form("auto, mma or reference")] = (
        "auto"
    )
    scratch_mb: Annotated[
        int, _form("a whole number of MiB from 1 to 65536", notation.parse_whole, ge=1, le=65536)
    ] = 2048
    pin: Annotated[str, _form("a path", os.path.expanduser)] = ""
    graph_bs: Annotated[tuple[int, ...], _form(notation.SIZES, notation.parse_sizes)] = ()
    ladder: Annotated[tuple[int, ...], _form(notation.SIZES, notation.parse_sizes)] = ()
    plan_table: Annotated[
        tuple[notation.Override, ...], _form(notation.TABLE, notation.parse_table)
    ] = ()
    tune: Annotated[bool, _form("1 or 0", _flag)] = False

    @property
    def scratch_limit(self) -> int:
        """In bytes."""
        return self.scratch_mb << 20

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
        return parse(typed)
    except ValueError as error:
        found = f"{name} is {typed!r:.200}" + (f": {error!s:.200}" if error.args else "")
        raise Refusal(found, required, "correct it or unset it") from None


def _is_set(typed: str) -> bool:
    return unquoted(typed).lower() not in UNSET


def enabled(environment: Mapping[str, str] = os.environ) -> bool:
    """Whether the plugin is on. This reads no other variable."""
    if is_off(environment):
        return False
    if _is_set(typed := environment.get(SWITCH, "")) and unquoted(typed).lower() not in ON:
        raise Refusal(f"{SWITCH} is {typed!r:.200}", "1 or 0", f"unset it, or {WAY_BACK}")
    return True


def _value(kind: Any, typed: str) -> Any:
    (form,) = kind.__metadata__
    try:
        return msgspec.convert(form.extra["parse"](unquoted(typed)), kind)
    except msgspec.ValidationError:
        raise ValueError from None


def _unknown(name: str, known: Collection[str]) -> Refusal:
    endings = {variable.removeprefix(SWITCH): variable for variable in known}
    nearest = difflib.get_close_matches(_plain(name).removeprefix(SWITCH), endings, 1, cutoff=0.7)
    return Refusal(
        f"{name if name.isidentifier() else ascii(name)} is not a setting",
        f"one of {', '.join(known)}",
        "unset it, or " + (f"spell it {endings[nearest[0]]}" if nearest else WAY_BACK),
    )


def _plain(name: str) -> str:
    """In capitals, and with no space or byte-order mark from an env file."""
    return re.sub(r"[^A-Z0-9_]", "", name.upper().replace("-", "_"))


def read_settings(environment: Mapping[str, str] = os.environ) -> Settings:
    """The settings, or a refusal that names the first variable that is misspelt or malformed."""
    fields = {_variable(field.name): field for field in msgspec.structs.fields(Settings)}
    known, values = (SWITCH, *fields), {}
    for name, typed in sorted(environment.items()):
        meant = name.startswith(f"{SWITCH}_") or _plain(name) in known
        if not meant or name == SWITCH or not _is_set(typed) or _SERVICE_LINK.search(name):
            continue
        if not (field := fields.get(name)):
            raise _unknown(name, known)
        (form,) = field.type.__metadata__
        values[field.name] = parsed(name, typed, partial(_value, field.type), form.description)
    return Settings(**values)
