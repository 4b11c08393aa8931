"""What a fingerprint sees, and what it does not."""

import ast

import pytest

from dsv41_moe.adapter.drift.fingerprint import of_folder, of_symbols

SOURCE = '''
import os

def load(tensor, shard="w1", *, full=False, **rest):
    """Load a shard."""
    size = tensor.shape[0] // 2  # half
    print(f"{shard!r:>{size}} of {size:d}" "é\\U0001FAE8", {**rest, 1: None}, b"\\0")
    return tensor[:size] if shard == "w1" else tensor[size:]

if os.name:
    class Layer(dict):
        limit = 7.0

        @property
        def size(self): return 1

        @size.setter
        def size(self, value): pass

        async def run(self, x: int) -> None:
            with x as y, (yield):
                match y:
                    case [1, *_] | None: return lambda: 0x10

def unrelated(): return 1
'''
SYMBOLS = ("load", "Layer", "absent")


def changed(old, new):
    assert old in SOURCE
    before, after = (of_symbols(s.encode(), SYMBOLS) for s in (SOURCE, SOURCE.replace(old, new)))
    return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}


def test_every_python_gives_these_values_which_stored_pins_rely_on():
    assert of_symbols(SOURCE.encode(), SYMBOLS) == {
        "load": "ee9e01cea11b300b",
        "Layer": "813cc55542f211f8",
        "Layer.size": "cbfe08537aa3663b",
        "Layer.run": "db7dae8f7d26f478",
    }


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("  # half", ""),
        ('    """Load a shard."""\n', ""),
        ("limit = 7.0", 'limit = (\n7.00\n)\n        """Of the gate."""'),
        ('"w1"', "u'w' '1'"),
        ('" "é', "é"),
        ("0x10", "16"),
        (": pass", ': """Nothing."""'),
        ("\n", "\r\n"),
        ("\nimport os", "\ufeff\nimport os, sys"),
        ("def unrelated(): return 1", "def unrelated(): return 2"),
        pytest.param(SOURCE, ast.unparse(ast.parse(SOURCE)), id="reformatted"),
    ],
)
def test_comments_docstrings_formatting_and_other_code_change_nothing(old, new):
    assert changed(old, new) == set()


@pytest.mark.parametrize(
    ("old", "new", "names"),
    [
        ('shard == "w1"', 'shard != "w1"', {"load"}),
        ("tensor[:size] if", "tensor[size:] if", {"load"}),
        ("full=False", "full=0", {"load"}),
        ("{**rest, 1: None}", "{1: None, **rest}", {"load"}),
        ("!r", "!s", {"load"}),
        ("7.0", "7", {"Layer"}),
        ("Layer(dict)", "Layer(list)", {"Layer"}),
        ("@property", "@staticmethod", {"Layer.size"}),
        (": pass", ": self.x = value", {"Layer.size"}),
        ("def run", "def go", {"Layer.run", "Layer.go"}),
        ("def unrelated", "def load", {"load"}),
        ("def unrelated", "def absent", {"absent"}),
    ],
)
def test_a_change_of_meaning_shows_in_just_its_own_symbol(old, new, names):
    assert changed(old, new) == names


def test_a_folders_fingerprint_covers_the_names_and_code_of_its_modules(tmp_path):
    def after(name, text):
        (tmp_path / name).write_text(text)
        return of_folder(tmp_path)

    (tmp_path / "inner").mkdir()
    first = after("inner/a.py", "x = 1")
    assert after("inner/a.py", "x = (1)  # one") == after("table.json", "{}") == first
    assert len({first, after("inner/a.py", "x = 2"), after("b.py", "")}) == 3
