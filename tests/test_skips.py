import subprocess
import sys
from pathlib import Path

TESTS = """import pytest
def test_tool(): pytest.skip("needs a tool")
def test_gpu(): pytest.skip("cuda: no GPU")
def test_good(): pass
"""


def test_only_a_skip_for_a_missing_tool_is_listed_and_fails(tmp_path, monkeypatch):
    def pytest(*arguments):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.skips", "-p", "no:hypothesispytest", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout.splitlines()[-1]

    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    (tmp_path / "test_a.py").write_text(TESTS)
    (tmp_path / "test_b.py").write_text("import pytest\npytest.importorskip('no_such_peer')")
    assert pytest("--skipped-to=list").startswith("1 passed, 3 skipped")
    assert (tmp_path / "list").read_text().split() == ["test_a.py::test_tool", "test_b.py"]
    assert pytest("--no-missing-tools", "test_a.py").startswith("1 failed, 1 passed, 1 skipped")
    assert pytest("--no-missing-tools", "test_b.py").startswith("1 error")
