"""Lists of sizes and plan tables, as settings and options write them.

A parser raises ValueError with the entry that it cannot read.
"""

import re
from collections.abc import Iterable
from itertools import groupby

import msgspec

from dsv41_moe.kernels.plans import PLANS

MAX_SIZE = 1 << 20
MAX_ENTRIES = 4096
BUILT_IN = "heur"

SIZES = f"up to {MAX_ENTRIES} sizes from 1 to {MAX_SIZE}, written as 1-8,10,12"
TABLE = (
    f"up to {MAX_ENTRIES} entries lo-hi=plan, lo-hi@kN=plan or n=plan, with commas between them; "
    f"the plans are {', '.join(PLANS)} and {BUILT_IN}"
)

# YAML may have made a float of it. A leading zero or a longer fraction is a thousands separator's.
_NUMBER = r"((?:0|[1-9][0-9]{0,17})(?:\.0)?|[1-9](?:\.[0-9]{1,9})?e\+[0-9]{1,2})"
_RANGE = rf"{_NUMBER}(?:-{_NUMBER})?"


class Override(msgspec.Struct, frozen=True, omit_defaults=True):
    """The plan for calls of `first` to `last` rows, in layers of this `top_k` or of any."""

    first: int
    last: int
    plan: str
    top_k: int | None = None


def parse_whole(text: str) -> int:
    if not re.fullmatch(_NUMBER, text.lower()) or not float(text).is_integer():
        raise ValueError(f"{text!r} is not a whole number")
    return int(float(text))


def _entries(text: str) -> list[str]:
    """Commas or spaces divide entries. A YAML list's dashes, brackets and quotes are dropped."""
    items = (re.sub(r"^- +(?=\S+$)", "", line.strip()) for line in text.splitlines())
    joined = re.sub(r" ?([-@=]) ?", r"\1", " ".join(",".join(items).split()))
    entries = re.findall(r"[^ ,'\"\[\]]+", joined)
    if len(entries) > MAX_ENTRIES:
        raise ValueError(f"it has {len(entries)} entries")
    return entries


def _bounds(entry: str, match: re.Match[str]) -> tuple[int, int]:
    first, last = parse_whole(match[1]), parse_whole(match[2] or match[1])
    if last < first:
        raise ValueError(f"the range in {entry!r} is reversed")
    return first, last


def parse_sizes(text: str) -> tuple[int, ...]:
    sizes: list[int] = []
    for entry in _entries(text):
        if not (match := re.fullmatch(_RANGE, entry.lower())):
            raise ValueError(f"{entry!r} is neither a size nor a range")
        first, last = _bounds(entry, match)
        if first < 1 or last > MAX_SIZE:
            raise ValueError(f"{entry!r} is out of bounds")
        if len(sizes) + last - first >= MAX_ENTRIES:
            raise ValueError(f"{entry!r} makes too many sizes")
        sizes += range(first, last + 1)
    return tuple(sorted(set(sizes)))


def parse_table(text: str) -> tuple[Override, ...]:
    table = []
    for entry in _entries(text):
        if not (match := re.fullmatch(rf"{_RANGE}(?:@k([1-9][0-9]?))?=(.+)", entry.lower())):
            raise ValueError(f"{entry!r} has a field missing or malformed")
        if match[4] not in (*PLANS, BUILT_IN):
            raise ValueError(f"{entry!r} names an unknown plan")
        top_k = int(match[3]) if match[3] else None
        table.append(Override(*_bounds(entry, match), match[4], top_k))
    return tuple(table)


def format_sizes(sizes: Iterable[int]) -> str:
    """Ascending sizes as `parse_sizes` reads them."""
    runs = groupby(enumerate(sizes), lambda pair: pair[1] - pair[0])
    spans = ([size for _, size in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
