"""The step file for other runtimes, on the Python binding alone."""

import itertools

import numpy as np
import onnx
import pytest

import ort_ops
from tests import helpers
from tests.helpers import normal
from tests.support import assert_close, parse, some
from tests.web.cases import cases, losses_of
from tests.web.plain_loop import PlainLoop

pytestmark = pytest.mark.filterwarnings("ignore:The step has . loops")
TYPES = onnx.TensorProto


@pytest.mark.parametrize("name", cases())
def test_it_trains_as_the_trainer_does(name, capfd):
    case = cases()[name]
    assert losses_of(PlainLoop(case.file()), case.batches) == pytest.approx(
        losses_of(case.trainer(), case.batches), abs=1e-4
    )
    assert not capfd.readouterr().err


@pytest.mark.parametrize("name", cases())
def test_it_is_standard_and_has_no_float64(name):
    file = cases()[name].file()
    onnx.checker.check_model(file, full_check=True)
    graph = onnx.shape_inference.infer_shapes(file).graph
    assert not file.functions and {node.domain for node in graph.node} == {""}
    assert TYPES.DOUBLE not in {value.type.tensor_type.elem_type for value in graph.value_info}
    assert {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)} == {TYPES.FLOAT, TYPES.INT32}
    assert not {value.name for value in graph.input} & {tensor.name for tensor in graph.initializer}
    assert any(node.op_type in ("If", "Loop", "Scan") for node in graph.node) == (name == "recurrent")
    # What is left in int64 are sizes, and constants on their way to int32.
    types = {value.name: value.type.tensor_type for value in graph.value_info}
    wide = {name for name, each in types.items() if each.elem_type == TYPES.INT64 and len(each.shape.dim) > 1}
    assert {node.op_type for node in graph.node if wide.intersection(node.input)} <= {"Cast"}


@pytest.mark.parametrize("trainable", [None, "b"])
def test_each_weight_is_stored_once(trainable):
    model = helpers.linear(1000, 1000)
    file = ort_ops.training_model(model, loss="mse", trainable=trainable, runtime="web")
    assert 1 < file.ByteSize() / model.ByteSize() < 1.02


WINDOWS = [
    *itertools.product([(3, 3)], [(1, 1)], [(1, 1, 1, 1), (0, 0, 0, 0), (2, 0, 1, 3)], [(9, 14), (3, 5), (16, 12)]),
    *itertools.product([(1, 1), (3, 3), (2, 5)], [(2, 2), (1, 3)], [(0, 0, 0, 0), (1, 2, 0, 1)], [(7, 10)]),
    *itertools.product([(1, 1), (1, 7)], [(1, 1)], [(0, 0, 0, 0), (0, 3, 0, 3)], [(4, 8), (9, 9)]),
]


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize(("kernel", "strides", "pads", "image"), some(WINDOWS))
def test_wide_convolutions_against_float64(kernel, strides, pads, image, is_static):
    def model(dtype):
        g = ort_ops.Builder()
        x = g.input("x", dtype, ["n", 64, *(image if is_static else "hw")])
        x = (
            x * g.weight("gain", normal(64, *image).astype(dtype))
            if is_static
            else x + g.weight("gain", np.zeros((64, 1, 1), dtype))
        )
        return g.model(y=g.Conv(x, g.weight("w", normal(65, 64, *kernel).astype(dtype)), strides=strides, pads=pads))

    x = normal(3, 64, *image, seed=1)
    batch = {"x": x, "target": normal(*helpers.predict(model("float32"), x=x).shape)}
    loss, gradients = helpers.loss_and_gradients(model("float64"), batch, "cpu", loss="mse")
    momentum = ort_ops.optim.SGD(momentum=0.5)  # whose first velocity is the gradient
    loop = PlainLoop(ort_ops.training_model(model("float32"), loss="mse", optimizer=momentum, runtime="web"))
    assert loop.step(batch) == pytest.approx(loss, 1e-5)
    for name, gradient in gradients.items():
        assert_close(loop.state[f"state/momentum/{name}"], gradient, 1e-5, name)


def test_pooling_gives_a_tie_to_the_first_and_nothing_to_a_masked_window():
    start = np.array([[[[1, 1, -np.inf, -np.inf], [1, 0, -np.inf, -np.inf]]]], np.float32)
    g = ort_ops.Builder()
    x = g.input("x", "float32", start.shape) + g.weight("w", np.zeros_like(start))
    model = g.model(y=g.Max(g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), -5.0).sum())
    loop = PlainLoop(ort_ops.training_model(model, loss=None, optimizer="sgd", lr=1, runtime="web"))
    assert loop.step({"x": start}) == -4
    assert loop.state["weight/w"].ravel().tolist() == [-1] + [0] * 7


HASH = """by = Constant<value_int = 1000003>() size = Constant<value_int = 7>()
    product = Mul(x, by) row = Mod(product, size)"""


@pytest.mark.parametrize("body", [HASH, "row = local.Hash(x)"], ids=["in the graph", "in a function"])
def test_a_models_own_integer_arithmetic_keeps_its_64_bits(body):
    text = f"""g (int64[n] x) => (float[n] y) <float[7] table = {{0, 1, 2, 3, 4, 5, 6}}> {{
        {body} y = Gather(table, row) }}
        <domain: "local", opset_import: ["": 18]> Hash (x) => (row) {{ {HASH} }}"""
    model = parse(text, local=1)
    x = np.arange(50_000, 50_007)
    loop = PlainLoop(ort_ops.training_model(model, loss="mse", trainable="table", runtime="web"))
    assert loop.step({"x": x, "target": x * 1000003 % 7}) == 0


def test_a_transposed_stack_times_a_vector():
    g, x, w = ort_ops.Builder(), normal(4, 3, 5), normal(3)
    model = g.model(y=g.input("x", "float32", ["n", 3, 5]).transpose(0, 2, 1) @ g.weight("w", w))
    loop = PlainLoop(ort_ops.training_model(model, loss="mse", runtime="web"))
    assert loop.step({"x": x, "target": x.transpose(0, 2, 1) @ w}) < 1e-10


def test_an_infinite_slope_behind_a_closed_relu_is_no_fault():
    g = ort_ops.Builder()
    model = g.model(y=g.Sqrt(g.Relu(g.input("x", "float32", ["n", 2]) @ g.weight("w", np.eye(2, dtype=np.float32)))))
    loop = PlainLoop(ort_ops.training_model(model, loss="mse", runtime="web"))
    loop.step({"x": [[4, -1]], "target": [[1, 1]]})
    assert not loop.status.any()


def test_a_batch_without_rows_has_a_bad_status():
    loop = PlainLoop(ort_ops.training_model(helpers.linear(), loss="mse", runtime="web"))
    loop.step(helpers.regression(0))
    assert loop.manifest["step"]["messages"][int(loop.status[0]) - 1] == "The batch has no rows."


def test_refusals(tmp_path):
    with pytest.raises(ort_ops.Error, match="must be 'native' or 'web'"):
        ort_ops.training_model(helpers.linear(), loss="mse", runtime="js")
    with pytest.raises(ort_ops.Error, match="only 'float32'"):
        ort_ops.training_model(helpers.linear(), loss="mse", runtime="web", precision="bfloat16")
    ort_ops.training_model(helpers.linear(), loss="mse", runtime="web", path=tmp_path / "step.onnx")
    with pytest.raises(ort_ops.Error, match="step"):
        ort_ops.Trainer(tmp_path / "step.onnx", loss="mse")
    with pytest.warns(UserWarning, match="WebGPU has none"):
        cases()["recurrent"].file()
