import numpy as np
import pytest

from tests.support import ROTATION

pytest.importorskip("torch")

from ort_ops.ir.table import RULES
from tests.random_graphs.cases import draw
from tests.random_graphs.comparison import judge
from tests.regions.emulation import emulated_gpu

# Each commit takes other seeds from a range that has once been run whole, so that a failure is a regression.
CHECKED, GROUPS, IN_A_GROUP = 74_000, 30, 10
FIRST = ROTATION % (CHECKED // (GROUPS * IN_A_GROUP)) * GROUPS * IN_A_GROUP


@pytest.mark.parametrize("group", range(GROUPS))
def test_steps_agree_with_float64(group, device_backend):
    for seed in range(FIRST + group * IN_A_GROUP, FIRST + (group + 1) * IN_A_GROUP):
        verdict = judge(seed, device_backend)
        report = [f"python -m tests.random_graphs {seed} --backend {device_backend}", *verdict.faults, str(draw(seed))]
        assert verdict.is_the_runtimes or not verdict.faults, "\n".join(report)


def test_a_gradient_that_is_one_percent_off_is_noticed(monkeypatch):
    def is_suited(case):
        is_exact = case.draft.dtype != np.float16 and case.precision == "float32"
        return is_exact and case.draft.nodes[-1].op_type == "Transpose"

    right = RULES["", "Transpose"]
    monkeypatch.setitem(RULES, ("", "Transpose"), lambda node, dy: right(node, dy * 1.01))
    seeds = [seed for seed in range(300) if is_suited(draw(seed))]
    assert len(seeds) >= 5
    assert np.mean([bool(judge(seed, "standard").faults) for seed in seeds]) > 0.7


@pytest.mark.parametrize("group", range(6))
def test_cuda_source_agrees_with_float64_on_the_host(group):
    for seed in range(FIRST + group * IN_A_GROUP, FIRST + (group + 1) * IN_A_GROUP):
        if draw(seed).draft.dtype != np.float16:  # on the CPU, ONNX Runtime may hand such a node float32
            with emulated_gpu():
                assert not judge(seed, "cpu").faults, f"seed {seed}\n{draw(seed)}"
