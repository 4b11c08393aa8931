"""Finding and reading a model's config.json, in folders, in the hub's cache and on a hub."""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from tests.adapter.cli.command import failures, run_json
from tests.adapter.configs import DEEPSEEK_V41 as V41

CLEAN = json.dumps(V41).encode()


def error(model):
    return run_json("plan", str(model))["error"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it_is_planned_by_folder_or_by_file(model, encoding):
    clean, folder = run_json("plan", model(V41)), model(V41, encoding)
    assert run_json("plan", folder) == run_json("plan", f"{folder}/config.json") == clean


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("encoding", "found"), [("utf-8-sig", "with a byte-order mark"), ("utf-16", "in UTF-16")]
)
def test_check_fails_a_config_that_transformers_cannot_read(model, encoding, found):
    from transformers import PreTrainedConfig

    with pytest.raises(OSError, match="not a valid JSON file"):
        PreTrainedConfig.get_config_dict(folder := model(V41, encoding))
    assert f"config.json is saved {found}" in failures("check", folder)["model"]


def test_of_a_repeated_key_the_last_counts(model):
    text = json.dumps(V41).replace('"hidden_size"', '"hidden_size": 64, "hidden_size"')
    assert run_json("plan", model(text))["geometries"][0]["hidden"] == 5120


def test_a_snapshot_in_the_hubs_cache(model, tmp_path):
    blob, snapshot = tmp_path / "cached[1]/blobs/0a1b", tmp_path / "cached[1]/snapshots/2c3d"
    for folder in (blob.parent, snapshot):
        folder.mkdir(parents=True)
    (snapshot / "config.json").symlink_to("../../blobs/0a1b")
    assert "it is a link to ../../blobs/0a1b, which is missing" in error(snapshot)
    blob.write_bytes(CLEAN)
    assert run_json("plan", str(snapshot)) == run_json("plan", model(V41))
    assert f"such as {snapshot}." in error(tmp_path / "cached[1]")


def test_a_path_from_home(model, tmp_path):
    assert run_json("plan", "~/config.json", HOME=model(V41)) == run_json("plan", str(tmp_path))


@pytest.mark.parametrize(
    "typed", ["", "gpt-oss", "./a/b", "'/a/b'", "~nobody-here/a", "https://huggingface.co/a/b"]
)
def test_what_is_neither_a_path_nor_a_name_is_quoted(typed):
    assert f"{typed!r} is no path in " in error(typed)


def test_a_missing_config_is_named(tmp_path):
    assert f"{tmp_path}/config.json cannot be read: No such file" in error(tmp_path)


@pytest.mark.vllm
def test_a_models_code_is_not_run(model, tmp_path):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder, mark = model(V41 | {"auto_map": classes}), tmp_path / "mark"
    for name in ("own.py", "__init__.py"):
        (tmp_path / name).write_text(f"open({str(mark)!r}, 'w').close()")
    assert run_json("plan", folder)["ok"]
    assert run_json("check", folder)["checks"][-1]["detail"].startswith("it would be taken")
    assert not mark.exists()
    subprocess.run([sys.executable, tmp_path / "own.py"], check=True)
    assert mark.exists()


class Hub(BaseHTTPRequestHandler):
    """It answers as the real one does a client with no token."""

    def do_HEAD(self):
        self.server.paths.add(self.path)
        status, code = {
            "fine": (200, ""),
            "gated": (401, "GatedRepo"),
            "gguf": (404, "EntryNotFound"),
            "proxied": (403, ""),
        }.get(self.path.split("/")[2], (401, "RepoNotFound"))
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": "a" * 40, "ETag": "b" * 40}
        for name, value in (headers | {"Content-Length": len(CLEAN)}).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CLEAN)

    def log_message(self, *_):
        pass


def test_names_on_a_hub_and_offline(model, tmp_path):
    def plan(*names, **variables):
        code = "import json, sys; from tests.adapter.cli.command import run_json; "
        code += "print(json.dumps([run_json('plan', 'lab/' + name) for name in sys.argv[1:]]))"
        others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "*"}
        environment = others | variables | {"HF_HOME": str(tmp_path / "hub")}
        output = subprocess.check_output([sys.executable, "-c", code, *names], env=environment)
        return json.loads(output)

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.paths = set()
        Thread(target=hub.serve_forever, daemon=True).start()
        fine, gated, misspelt, gguf, proxied = plan("fine", "gated", "fien", "gguf", "proxied")
        cached, offline = plan("fine", "gated", HF_HUB_OFFLINE="1")
        hub.shutdown()
    assert fine == cached == run_json("plan", model(V41))
    assert {path.split("/")[-1] for path in hub.paths if path.startswith("/lab")} == {"config.json"}
    assert "it is gated" in gated["error"]
    assert "correct the spelling" in misspelt["error"]
    assert "it has no config.json" in gguf["error"]
    assert "cannot be reached: 403" in proxied["error"]
    assert "not in the hub's cache" in offline["error"]
