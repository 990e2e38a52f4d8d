import pytest

from tests.conftest import _working


@pytest.fixture(params=["cpu", "emulated", "cuda"])
def device(request):
    """Who runs the regions: the CPU's programs, CUDA's source on the host, or a GPU."""
    _working("cuda" if request.param == "cuda" else "cpu")
    return request.param
