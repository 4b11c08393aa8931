"""Where the checkout is, and where a process that a test starts finds its modules."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python_path(*ahead, behind=None):
    """This process's PYTHONPATH, with more folders on either side."""
    folders = *ahead, os.environ.get("PYTHONPATH"), behind
    return os.pathsep.join(map(str, filter(None, folders)))
