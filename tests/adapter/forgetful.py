"""Run an engine's module as a driver would whose workers do not get one of its variables."""

import os
import runpy
import sys
from importlib import import_module

if __name__ == "__main__":
    del sys.argv[0]
    variable, module = sys.argv.pop(0), sys.argv[0]
    import_module(f"dsv41_moe.adapter.{module.partition('.')[0]}.plugin").watch().check()
    del os.environ[variable]
    runpy.run_module(module, run_name="__main__")
