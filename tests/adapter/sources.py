"""vLLM's pinned releases, and copies of its source to edit."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from dsv41_moe.adapter.drift.pin import built_in_pins
from dsv41_moe.adapter.drift.target import Installed
from dsv41_moe.adapter.vllm.target import VLLM

RELEASES = [pin.version for pin in built_in_pins(VLLM)]
EXPERTS = "model_executor/layers/fused_moe/routed_experts.py"
LOAD_W13 = "vllm.model_executor.layers.fused_moe.routed_experts.RoutedExperts._load_w13"

# Edits: a file, some text in it, and what takes that text's place.
SWAPPED = (
    EXPERTS,
    "        # Narrow parameter and load.\n        # w1,",
    '        shard_id = {"w1": "w3", "w3": "w1"}[shard_id]\n        # w1,',
)
RENAMED = (EXPERTS, "_get_quant_method", "_choose_quant_method")
HARMLESS = (EXPERTS, "        quant_method = None\n", "        quant_method = unused = None\n")
NIGHTLY = ("_version.py", "'0.36.0'", "'0.36.1rc1.dev7+gabcdef012'")


def set_apart(package, version):
    """The folder in which `make test` installs another release of a package."""
    folder = Path(sys.prefix, "releases", f"{package}-{version}")
    if not folder.exists():
        pytest.skip(f"needs {package} {version} in {folder}")
    return folder


def release_folder(version):
    """The folder that holds this release of vLLM."""
    if Installed(VLLM).release.version == version:
        return VLLM.folder().parent
    return set_apart("vllm", version)


def edited_vllm(folder, *edits):
    """Copy the vLLM that an import would find. Files that are not edited are links."""
    shutil.copytree(VLLM.folder(), folder / "vllm", copy_function=os.symlink)
    for name, old, new in edits:
        path = folder / "vllm" / name
        text = path.read_text()
        assert old in text
        path.unlink()
        path.write_text(text.replace(old, new))
    return folder
