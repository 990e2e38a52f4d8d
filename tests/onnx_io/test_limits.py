"""Past a limit, input is refused with our own error and little memory. Up to it, input works."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import pytest

import ort_ops
from tests.onnx_io import oversized
from tests.support import run


def test_oversized_input_is_refused_under_a_memory_cap(tmp_path):
    command = [sys.executable, "-m", "tests.onnx_io.oversized", tmp_path]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    found = dict(map(json.loads, printed.splitlines()))
    assert {
        name: found[name] for name, (_, wanted) in oversized.CASES.items() if not re.search(wanted, found[name])
    } == {}


@pytest.mark.parametrize(
    ("model", "sign"),
    [
        (oversized.nested_ifs(30), -1),
        (oversized.chain_of_calls(64, "b = NEXT(a)"), -1),
        (oversized.chain_of_calls(8, "c = NEXT(a) b = NEXT(c)"), 1),
        (oversized.nested_loops(3), 4),
    ],
    ids=["subgraphs", "calls", "doubling calls", "loops"],
)
def test_deep_models_within_the_limits_work(model, sign):
    found = run(ort_ops.grad(model.SerializeToString(), wrt="w"), {"x": np.float32([[3, 5]])})
    assert found["w_grad"].tolist() == [3 + 2 * sign, 5 + 2 * sign]


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("kind", sorted(onnx.helper.get_all_tensor_dtypes() - {onnx.TensorProto.STRING}))
def test_whole_tensors_of_every_type_and_storage_are_accepted(kind, raw):
    array, model = np.ones((3, 3), onnx_ir.DataType(kind).numpy()), oversized.model_with("big = Identity(w)")
    stored = onnx.numpy_helper.from_array(array, "t") if raw else onnx.helper.make_tensor("t", kind, [3, 3], array)
    model.graph.initializer.append(stored)
    assert ort_ops.lower(model).graph.initializer[-1] == stored
