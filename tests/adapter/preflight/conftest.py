import json

import pytest


@pytest.fixture
def model(tmp_path):
    """Writes a config.json with Windows' line ends, and returns its folder."""

    def write(config, encoding="utf-8"):
        text = config if isinstance(config, str) else json.dumps(config, indent=1)
        (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
        return str(tmp_path)

    return write
