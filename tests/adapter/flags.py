"""The flags that a server's refusals name, against its engine's own parser."""

import re
from pathlib import Path

ADAPTER = Path(__file__).parents[2] / "adapter"
REFUSING = ("hooks", "method", "modes", "reloads", "translate", "updates")


def unknown_flags(engine, parser):
    own = (path for path in (ADAPTER / engine).glob("*.py") if path.stem in REFUSING)
    source = "".join(path.read_text() for path in (*own, *ADAPTER.glob("layer/*.py")))
    return set(re.findall(r"--\w[\w-]+", source)) - parser._option_string_actions.keys()
