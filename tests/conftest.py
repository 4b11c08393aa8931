import os
import sys
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

from dsv41_moe.adapter.cli.engines import driver
from dsv41_moe.kernels.moe import has_kernels
from dsv41_moe.kernels.moe.devices import lacks_fp8
from tests.adapter import forked
from tests.kernels.posing import pose
from tests.paths import ROOT, python_path

CUDA = torch.device("cuda")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


def pytest_configure():
    """Some processes inherit PYTHONPATH, and others are handed sys.path."""
    sys.path.append(startup := str(ROOT / "tests/startup"))
    os.environ["PYTHONPATH"] = python_path(behind=startup)
    pose()
    forked.install()


def pytest_collection_modifyitems(items):
    missing = {
        "gpu": None if has_kernels(CUDA) else "needs a GPU that the kernels run on",
        "fp8": "needs a GPU with FP8" if lacks_fp8(CUDA) else None,
        "slow": None if os.environ.get("SLOW_TESTS") == "1" else "slow: set SLOW_TESTS=1",
        "vllm": None if find_spec("vllm") else "needs vLLM",
        "sglang": None if find_spec("sglang") else "needs SGLang",
    }
    for item in items:
        for marker, reason in missing.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The reference backend, and then the tuned kernels."""
    return request.param


@pytest.fixture(scope="session", params=[pytest.param("fp8", marks=pytest.mark.fp8), "bf16"])
def precision(request):
    return request.param


@pytest.fixture(
    scope="session",
    params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("vllm", "sglang")],
)
def engine(request):
    return driver(request.param)
