"""Which kernels are installed, and whether they are the ones that the wheel was built with."""

from functools import cache
from pathlib import Path

import msgspec

from dsv41_moe.adapter.drift import fingerprint
from dsv41_moe.adapter.files import read_json
from dsv41_moe.adapter.settings import WAY_BACK
from dsv41_moe.kernels.refusal import Refusal

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE.parents[1]
"""The installed package, or the checkout that an editable install links to."""
_REQUIRED = "the files that the wheel was built with"
_REMEDY = f"install dsv41-moe again, or {WAY_BACK}"


class Record(msgspec.Struct, frozen=True):
    """What hatch_build.py puts in a wheel."""

    commit: str | None
    kernels: str


@cache
def kernels_fingerprint() -> str:
    try:
        return fingerprint.of_folder(_ROOT / "kernels")
    except (OSError, SyntaxError, ValueError) as error:
        raise Refusal(f"its kernels cannot be read: {error}", _REQUIRED, _REMEDY) from None


def verify_kernels() -> str:
    """Where the kernels come from, or a refusal if they were changed since the build."""
    found = kernels_fingerprint()
    if (_ROOT / "pyproject.toml").exists():
        return f"kernels {found} from an editable checkout, which no record vouches for"
    record = read_json(_HERE / "build.json", Record, _REQUIRED, _REMEDY)
    commit = f"commit {record.commit}" if record.commit else "an unrecorded commit"
    if found != record.kernels:
        raise Refusal(
            f"the kernels in {_ROOT / 'kernels'} have the fingerprint {found}",
            f"{record.kernels}, as built from {commit}",
            _REMEDY,
        )
    return f"kernels {found}, as built from {commit}"
