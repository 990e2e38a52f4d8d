import pytest

from tests.language import tiny


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """Where the families' files are kept for all tests."""
    return tmp_path_factory.mktemp("families")


@pytest.fixture
def folder(tmp_path):
    return tiny.write(tmp_path / "base")
