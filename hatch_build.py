"""Record, in what is built, its commit and the fingerprint of its kernels."""

import json
import os
import runpy
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

RECORD = "adapter/drift/build.json"


def _commit(root: Path) -> str | None:
    """From git, or from the builder where the source comes without its history."""
    if not ((root / ".git").exists() and shutil.which("git")):
        return os.environ.get("SOURCE_COMMIT") or None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None


class RecordBuild(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        # A wheel that is built from an sdist keeps the sdist's record.
        if version == "editable" or (root / RECORD).exists():
            return
        of_folder = runpy.run_path(str(root / "adapter/drift/fingerprint.py"))["of_folder"]
        self._folder = TemporaryDirectory()
        record = Path(self._folder.name, "build.json")
        record.write_text(
            json.dumps({"commit": _commit(root), "kernels": of_folder(root / "kernels")})
        )
        build_data["force_include"][str(record)] = RECORD
