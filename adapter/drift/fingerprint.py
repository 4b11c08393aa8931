"""Digests of syntax trees, which are the same on every Python and blind to how code is written.

Sources are read, and never imported. The wheel's build runs this file alone, so it imports nothing
of ours.
"""

import ast
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_SPELLING = ("ctx", "kind", "type_comment", "type_ignores")


def _does_nothing(node: object) -> bool:
    """A docstring, `...` or `pass`."""
    bare = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return bare or isinstance(node, ast.Pass)


def _format_parts(node: ast.JoinedStr) -> Iterator[object]:
    """Pythons differ in where they cut an f-string's text, and in keeping empty pieces of it."""
    for is_text, parts in groupby(node.values, lambda part: isinstance(part, ast.Constant)):
        if not is_text:
            yield from parts
        elif text := "".join(map(ast.literal_eval, parts)):
            yield text


def _canonical(node: object) -> object:
    """Nested lists. Empty fields are left out, since newer Pythons add some."""
    if isinstance(node, ast.JoinedStr):
        return ["JoinedStr", *map(_canonical, _format_parts(node))]
    if isinstance(node, ast.AST):
        fields = ((name, _canonical(value)) for name, value in sorted(ast.iter_fields(node)))
        kept = [[name, v] for name, v in fields if name not in _SPELLING and v not in (None, [])]
        return [type(node).__name__, *kept]
    if isinstance(node, list):
        return [_canonical(item) for item in node if not _does_nothing(item)]
    return node


def _digest(nodes: list[object]) -> str:
    return hashlib.sha256(ascii(_canonical(nodes)).encode()).hexdigest()[:16]


def _definitions(scope: ast.AST) -> Iterator[_Definition]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, _Definition):
            yield node
        elif not isinstance(node, ast.expr):  # an `if` or a `try`
            yield from _definitions(node)


def is_within(name: str, symbols: Iterable[str]) -> bool:
    """Whether a dotted name is one of the symbols, or a member of one."""
    return any(f"{name}.".startswith(f"{symbol}.") for symbol in symbols)


def of_symbols(source: bytes, symbols: Iterable[str]) -> dict[str, str]:
    """A fingerprint for each of a module's functions, classes and methods that `symbols` name.

    Each method of a class has its own, and the class's covers the rest of its body. A name that is
    defined more than once, as overloads and properties are, has one for all of its definitions.
    """
    named: dict[str, list[object]] = defaultdict(list)
    for node in _definitions(ast.parse(source)):
        named[node.name].append(node)
        if isinstance(node, ast.ClassDef):
            for member in _definitions(node):
                named[f"{node.name}.{member.name}"].append(member)
            node.body = [child for child in node.body if not isinstance(child, _Definition)]
    wanted = tuple(symbols)
    return {name: _digest(nodes) for name, nodes in named.items() if is_within(name, wanted)}


def of_folder(folder: Path) -> str:
    """One fingerprint for the names and the code of all the modules under a folder."""
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*.py")}
    return _digest([[name, ast.parse(paths[name].read_bytes(), name)] for name in sorted(paths)])
