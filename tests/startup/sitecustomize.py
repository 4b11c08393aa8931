"""Runs in the engines' processes that the tests start. Most import, do a little, and end.

The collector takes a third of that time, walking the modules' objects on the way in and out.
"""

import atexit
import gc
import os

gc.set_threshold(500_000)
atexit.register(gc.freeze)

if "PRETEND_HOST" in os.environ:
    import pretend_host  # noqa: F401
