import gc
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # must be set before ONNX Runtime starts
os.environ["ORT_OPS_VERIFY"] = "1"  # after every pass

import numpy as np
import pytest

from ort_ops.runtime import backends
from tests.support import RANDOM, ROTATION


def pytest_report_header():
    return f"ORT_OPS_ROTATION={ROTATION} repeats this choice of samples"


def pytest_collection_finish():
    """The modules and the test items stay to the end, so the garbage collector need not search them."""
    gc.freeze()
    gc.set_threshold(20_000)


def _working(name):
    """The back end, or a skip that says why not. ORT_OPS_REQUIRE lists those that may not be skipped."""
    if (problem := backends.problem(name)) is not None:
        if name in os.environ.get("ORT_OPS_REQUIRE", "").split(","):
            pytest.fail(problem)
        pytest.skip(f"{name}: {problem}")
    return name


@pytest.fixture(autouse=True)
def _restart_random():
    """So that a test's data does not depend on which others ran before it."""
    RANDOM.bit_generator.state = np.random.PCG64(0).state


@pytest.fixture(params=backends.BACKENDS)
def backend(request):
    return _working(request.param)


@pytest.fixture(params=["cpu", "cuda"])
def device_backend(request):
    return _working(request.param)


@pytest.fixture
def cuda():
    return _working("cuda")


@pytest.fixture(scope="session")
def python():
    return _working("python")
