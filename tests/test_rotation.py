"""The rotation that decides which of the costly cases a run takes."""

import pytest

from tests import support


@pytest.fixture(autouse=True)
def _nothing_chosen(monkeypatch):
    monkeypatch.delenv("ORT_OPS_ROTATION", raising=False)
    monkeypatch.setattr(support, "THOROUGH", False)


def test_three_rotations_take_each_case_once(monkeypatch):
    taken = []
    for rotation in (7, 8, 9):
        monkeypatch.setattr(support, "ROTATION", rotation)
        taken += support.some(range(10))
    assert sorted(taken) == list(range(10))


def test_without_git_the_rotation_follows_the_sources(tmp_path):
    source = tmp_path / "ort_ops" / "api.py"
    source.parent.mkdir()
    source.write_text("one")
    first = support.rotation(tmp_path)
    assert support.rotation(tmp_path) == first
    source.write_text("two")
    assert support.rotation(tmp_path) != first


def test_the_rotation_can_be_chosen(monkeypatch, tmp_path):
    monkeypatch.setenv("ORT_OPS_ROTATION", "41")
    assert support.rotation(tmp_path) == 41
