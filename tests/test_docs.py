"""The worked examples in the docs give what they show."""

import doctest
from pathlib import Path

import pytest

from ort_ops.ir.table import RULES

PAGES = [page for page in sorted((Path(__file__).parents[1] / "docs").glob("*.md")) if ">>> " in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page):
    try:
        result = doctest.testfile(str(page), module_relative=False)
    finally:
        RULES.pop(("my", "Snap"), None)
    assert result.attempted > 0
    assert result.failed == 0
