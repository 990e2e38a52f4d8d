"""A name is unique only within its own graph, so sibling branches may each have their own `w`."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import ort_ops
from tests.helpers import load, normal, trainer
from tests.support import parse

THEN, ELSE, LAST = (normal(20, 20, seed=seed) / 4 for seed in range(3))
X = normal(3, 20, seed=3)
BRANCHES = {
    "initializer": "b() => (float[n,20] r) <float[1] w = {0}> { r = MatMul(x, w) }",
    "constant": "b() => (float[n,20] r) { w = Constant<value = float[1] {0}>() r = MatMul(x, w) }",
    "next name taken": "b() => (float[n,20] r) <float[1] w = {0}> { w_1 = MatMul(x, w) r = Identity(w_1) }",
    "returned": "b() => (float[20,20] w) <float[1] w = {0}> {}",
}
PAIRS = [*((name, name) for name in BRANCHES), ("initializer", "constant")]


def saved(folder, then, otherwise, in_function):
    body = f"i = If<then_branch = {BRANCHES[then]}, else_branch = {BRANCHES[otherwise]}>(c) "
    body += "j = MatMul(x, i)" if then == "returned" else "j = Identity(i)"
    function = f'<domain: "local", opset_import: ["": 18]> f(x, c) => (j) {{ {body} }}'
    text = "g(float[n,20] x, bool c) => (float[n,20] y) <float[1] v = {0}> { %s y = MatMul(j, v) } %s"
    model = parse(text % (("j = local.f(x, c)", function) if in_function else (body, "")), local=1)
    branches = [each.g for each in (model.functions[0] if in_function else model.graph).node[0].attribute]
    with open(folder / "weights", "wb") as file:
        for graph, array in zip((*branches, model.graph), (THEN, ELSE, LAST), strict=True):
            tensor = graph.initializer[0] if graph.initializer else graph.node[0].attribute[0].t
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
            onnx.external_data_helper.set_external_data(tensor, "weights", file.tell(), array.nbytes)
            file.write(tensor.raw_data)
            tensor.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def assert_right(session):
    for condition, weight in ((True, THEN), (False, ELSE)):
        found = session.run(["y"], {"x": X, "c": np.array(condition)})[0]
        np.testing.assert_allclose(found, X @ weight @ LAST, atol=1e-5)


def plain(model):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize(("then", "otherwise"), PAIRS)
def test_each_branch_keeps_its_own_weights(then, otherwise, in_function, tmp_path):
    path, out = saved(tmp_path, then, otherwise, in_function), tmp_path / "out.onnx"
    assert_right(ort_ops.session(path, "standard"))
    for transform in (ort_ops.lower, ort_ops.grad, ort_ops.fuse):
        assert_right(plain(transform(path)))
        transform(path, path=out)
        assert_right(plain(out))


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize(("then", "otherwise"), PAIRS)
def test_and_keeps_them_in_training(then, otherwise, in_function, tmp_path):
    one = trainer(saved(tmp_path, then, otherwise, in_function), loss="mse", lr=0)
    for condition, weight in ((True, THEN), (False, ELSE)):
        assert one.step({"x": X, "c": np.array(condition), "target": X @ weight @ LAST}) < 1e-10
    one.save(tmp_path / "checkpoint")
    assert_right(plain(one.export()))
    load(tmp_path / "checkpoint").export(tmp_path / "out.onnx")
    assert_right(plain(tmp_path / "out.onnx"))
