"""What docs/refusals.md quotes, against the strings in the code."""

import ast
import re

import pytest

from tests.paths import ROOT

PAGE = (ROOT / "docs/refusals.md").read_text()
VARIES = "…"


def _text(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(map(_text, node.values))
    if isinstance(node, ast.FormattedValue):
        return "DSV41_MOE" if ast.unparse(node.value) == "SWITCH" else VARIES
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _strings(node):
    """A docstring is no message."""
    if text := _text(node):
        yield text
    elif not (isinstance(node, ast.Expr) and _text(node.value)):
        for child in ast.iter_child_nodes(node):
            yield from _strings(child)


@pytest.fixture(scope="module")
def strings():
    patterns = "adapter/**/*.py", "kernels/**/*.py", "sitecustomize/*.py"
    paths = (path for pattern in patterns for path in ROOT.glob(pattern))
    return "\n".join(text for path in paths for text in _strings(ast.parse(path.read_text())))


def test_each_quoted_message_is_in_the_code(strings):
    cells = re.findall(r"^\| (`.*?) \|", PAGE, re.MULTILINE)
    quotes = [quote for cell in cells for quote in re.findall("`(.+?)`", cell)]
    assert len(quotes) >= len(cells) > 0
    patterns = {quote: re.escape(quote).replace(VARIES, f"{VARIES}.*") for quote in quotes}
    assert [quote for quote, pattern in patterns.items() if not re.search(pattern, strings)] == []


def test_each_flag_on_the_page_is_one_that_a_message_names(strings):
    flag = re.compile(r"--\w[\w-]+")
    assert set(flag.findall(PAGE)) - set(flag.findall(strings)) == set()
