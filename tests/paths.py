"""Where a process that a test starts finds its modules."""

import os


def python_path(*ahead, behind=None):
    """This process's PYTHONPATH, with more folders on either side."""
    folders = *ahead, os.environ.get("PYTHONPATH"), behind
    return os.pathsep.join(map(str, filter(None, folders)))
