"""What reaches a process that an engine starts on another node."""

import os
import subprocess
import sys
from functools import wraps

import pytest

from dsv41_moe.adapter.drift.actors import require_variables_from_driver, variables_for_actors
from dsv41_moe.adapter.drift.patch import _around
from dsv41_moe.kernels.refusal import Refusal

_CORE = """
import cloudpickle
from dsv41_moe.adapter.vllm.core import _roll_call
print(cloudpickle.dumps(_roll_call()).hex())
"""
_WORKER = """
import pickle, sys, types
sys.modules["dsv41_moe"] = None
print(pickle.loads(bytes.fromhex(sys.argv[1]))(types.SimpleNamespace()))
"""


def test_an_actor_can_tell_whether_its_driver_has_the_plugin(monkeypatch):
    monkeypatch.setattr(os, "environ", {"DSV41_MOE_TUNE": "1", "HF_TOKEN": "secret"})
    with pytest.raises(Refusal, match="the driver of this Ray actor runs without the plugin"):
        require_variables_from_driver()
    os.environ = variables_for_actors()  # noqa: B003
    assert os.environ == {"DSV41_MOE": "1", "DSV41_MOE_TUNE": "1"}
    require_variables_from_driver()


@pytest.mark.vllm
def test_a_worker_that_lacks_the_plugin_can_still_say_so():
    call = subprocess.check_output([sys.executable, "-c", _CORE], text=True).split()[-1]
    assert subprocess.check_output([sys.executable, "-c", _WORKER, call]) == b"False\n"


class Core:
    def step(self):
        return "stock"


def test_a_hook_reaches_an_actor_whose_class_has_a_copy_of_the_method():
    class Own(Core):
        def step(self):
            return "own"

    class Middle(Core):
        pass

    class Actor(Middle):
        step = wraps(Core.step)(lambda self, stock=Core.step: stock(self))

    with _around(f"{__name__}:Core.step", lambda stock, self: f"hooked {stock(self)}"):
        assert (Actor().step(), Own().step()) == ("hooked stock", "own")
