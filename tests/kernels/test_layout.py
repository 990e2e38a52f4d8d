import re

from tests.kernels.thresholds.sources import KERNELS


def test_only_an_operator_includes_its_own_headers():
    includes = [
        (path.relative_to(KERNELS).as_posix(), folder)
        for path in KERNELS.rglob("*.*")
        for folder in re.findall(r'#include "(ops/\w+/|\.\.)', path.read_text())
    ]
    assert len(includes) > 50
    assert [(path, folder) for path, folder in includes if not path.startswith(folder)] == []
