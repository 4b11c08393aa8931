"""The engines' pinned releases, and copies of their source to edit."""

import sys
from functools import partial
from pathlib import Path

import pytest

from dsv41_moe import adapter
from dsv41_moe.adapter.drift.pin import built_in_pins
from dsv41_moe.adapter.drift.target import Installed
from dsv41_moe.adapter.sglang.target import SGLANG
from dsv41_moe.adapter.vllm.target import VLLM

ADAPTER = Path(adapter.__file__).parent
VLLM_PIN = ADAPTER / "drift/pins/vllm-0.36.0.json"
RELEASES = [pin.version for pin in built_in_pins(VLLM)]
SGLANG_RELEASES = [pin.version for pin in built_in_pins(SGLANG)]
SGLANG_CASES = [
    pytest.param(version, marks=[pytest.mark.slow] * (version != SGLANG_RELEASES[-1]))
    for version in SGLANG_RELEASES
]
"""CI has time for the newest."""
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
SGLANG_SWAPPED = (
    "srt/layers/moe/fused_moe_triton/layer.py",
    '(not switch_w13 and shard_id == "w3")',
    '(not switch_w13 and shard_id == "w1")',
)
SGLANG_LOAD_W13 = "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE._load_w13"


def set_apart(package, version):
    """The folder in which `make test` installs another release of a package."""
    folder = Path(sys.prefix, "releases", f"{package}-{version}")
    if not folder.exists():
        pytest.skip(f"needs {package} {version} in {folder}")
    return folder


def release_folder(version, target=VLLM):
    """The folder that holds this release of an engine."""
    if Installed(target).release.version == version:
        return target.folder().parent
    return set_apart(target.package, version)


def _rewrite(copy, name, text):
    """Write a file under a tree of links, with real folders on the way to it and no others."""
    path = copy / name
    for folder in [copy / parent for parent in reversed(Path(name).parents)]:
        if folder.is_symlink():
            original = folder.readlink()
            folder.unlink()
            folder.mkdir()
            for entry in original.iterdir():
                if entry.name != "__pycache__":
                    (folder / entry.name).symlink_to(entry)
    path.unlink()
    path.write_text(text)


def _linked(original, copy):
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.symlink_to(original)
    return copy


def edited(target, folder, *edits):
    """Copy the engine that an import would find. What is not edited is linked."""
    copy = _linked(target.folder(), folder / target.package)
    for name, old, new in edits:
        text = (copy / name).read_text()
        assert old in text
        _rewrite(copy, name, text.replace(old, new))
    return folder


edited_vllm, edited_sglang = partial(edited, VLLM), partial(edited, SGLANG)


def broken_plugin(folder, module):
    """A copy of our adapter in which one module cannot be imported."""
    _rewrite(
        _linked(ADAPTER, folder / "dsv41_moe/adapter"), module, "import a_library_that_is_gone"
    )
    return folder
