"""Our own files, as people save, mount and damage them.

The samples in format_1 are as release 0.1.0 has them. Never edit one: every release must open it.
"""

import json
import os
from pathlib import Path

import msgspec
import pytest

from dsv41_moe.adapter.drift.pin import read_pin
from dsv41_moe.adapter.files import MAX_BYTES
from dsv41_moe.adapter.gates.tape import read_tape
from dsv41_moe.adapter.tuning.tables import read_table
from dsv41_moe.kernels.refusal import Refusal

READERS = {"pin": read_pin, "table": read_table, "tape": read_tape}
SAMPLES = {kind: Path(__file__).with_name("format_1") / f"{kind}.json" for kind in READERS}
each_kind = pytest.mark.parametrize("kind", READERS)


def problem(kind, path):
    with pytest.raises(Refusal) as caught:
        READERS[kind](path)
    assert str(path) in caught.value.found
    return caught.value.found


def holds(read, written):
    """A later release may add fields."""
    if isinstance(written, dict):
        return all(holds(read[key], value) for key, value in written.items())
    return read == written


@each_kind
def test_a_file_of_format_1_opens_whole(kind):
    read = json.loads(msgspec.json.encode(READERS[kind](SAMPLES[kind])))
    assert holds(read, json.loads(SAMPLES[kind].read_text()))


@each_kind
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_in_a_config_map(kind, encoding, tmp_path):
    (tmp_path / "..2027_01_09").mkdir()
    (tmp_path / "..data").symlink_to("..2027_01_09")
    (path := tmp_path / "a.json").symlink_to("..data/a.json")
    path.write_text(SAMPLES[kind].read_text(), encoding, newline="\r\n")
    assert READERS[kind](path) == READERS[kind](SAMPLES[kind])


@pytest.mark.parametrize(
    ("content", "found"),
    [
        (b" \r\n", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0a\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>404</title>", "a page of HTML"),
        (b'{\n  // why\n"format": 1}', "not JSON from '// why"),
        (b'{"format": 1,\n"tokens": [5,', "breaks off in line 2, column 14"),
        (b'{"format": 1, "engine": "caf\xe9"}', "not text in UTF-8, from byte 28"),
        (b'{"format": 1, "a": 1, "a": 2}', "the key 'a' twice"),
        pytest.param(b"[" * 1_000_000, "nested too deeply", id="deep"),
        pytest.param(b" " * (MAX_BYTES + 1), "larger than 16 MiB", id="huge"),
    ],
)
def test_what_is_in_a_files_place_is_named(content, found, tmp_path):
    (path := tmp_path / "a.json").write_bytes(content)
    assert found in problem("pin", path)


def test_a_folder_or_an_idle_pipe_is_refused_and_a_pipe_with_a_writer_is_read(tmp_path):
    assert "Is a directory" in problem("pin", tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert "it is empty" in problem("pin", tmp_path / "pipe")
    reader, writer = os.pipe()
    with os.fdopen(reader), os.fdopen(writer, "w") as pipe:
        pipe.write("[5, 6]")
        pipe.close()
        assert read_tape(Path(f"/dev/fd/{reader}")).tokens == [5, 6]


@pytest.mark.parametrize(
    ("kind", "changes", "found"),
    [
        *((kind, {"format": 2, "new": 1}, "format 2, which needs a later") for kind in READERS),
        *((kind, {"format": "1"}, "`$.format`") for kind in READERS),
        ("pin", {"triton": ""}, "`triton` is empty"),
        ("pin", {"symbols": {"vllm.a": "0a 1b"}}, "the fingerprint of 'vllm.a' is '0a 1b'"),
        ("pin", {"symbols": None}, "`$.symbols`"),
        ("tape", {"tokens": [5, 6.0]}, "`$.tokens[1]`"),
        ("tape", {"tokens": [5, 2**31]}, "<= 2147483647"),
        ("table", {"plans": [{"first": 9, "last": 1, "plan": "t16"}]}, "the rows 9 to 1"),
        ("table", {"plans": [{"first": 1, "last": 9, "plan": "T16"}]}, "unknown plan 'T16'"),
        ("table", {"plans": [{"first": 1, "last": 9, "plan": "t16"}] * 4097}, "length <= 4096"),
    ],
)
def test_a_bad_value_is_named(kind, changes, found, tmp_path):
    (path := tmp_path / "a.json").write_text(
        json.dumps(json.loads(SAMPLES[kind].read_text()) | changes)
    )
    assert found in problem(kind, path)


def test_a_tape_from_home(monkeypatch):
    monkeypatch.setenv("HOME", str(SAMPLES["tape"].parent))
    assert read_tape(Path("~/tape.json")).tokens == [5, 6, 7, 8]
