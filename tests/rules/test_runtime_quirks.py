"""Gradients that ONNX Runtime's own rewrites and kernels could spoil."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import ort_ops
from tests.support import RANDOM, assert_close, parse, run

_OPEN = "import onnxruntime, sys; onnxruntime.InferenceSession(sys.argv[1], providers=['CPUExecutionProvider'])"


@pytest.mark.parametrize(
    ("extreme", "wins"),
    [
        ("Max(p, x)", lambda p, x: p > x),
        ("Min(p, x)", lambda p, x: p < x),
        ("ReduceMax(p, axes)", lambda p, x: p == p.max(2, keepdims=True)),
        ("ReduceMin(p, axes)", lambda p, x: p == p.min(2, keepdims=True)),
    ],
)
def test_a_float16_extreme_of_a_computed_value_has_its_gradient(extreme, wins):
    """The CPU provider leaves the convolution unrounded for some of its readers."""
    model = parse(f"""g(float16[n, 1, 4] w, float16[1, 1, 1] k, float16[n, 1, 4] x) => (float16 y) {{
        axes = Constant<value_ints = [2]>()
        p = Conv(w, k)
        e = {extreme}
        y = ReduceSum<keepdims = 0>(e)
    }}""")
    w = (RANDOM.uniform(0.9, 1.1, (50, 1, 4)) * [0.3, 0.6, 1.4, 1.9]).astype(np.float16)
    k, x = np.full((1, 1, 1), 0.7, np.float16), np.full(w.shape, 0.7, np.float16)
    p = w.astype(np.float64) * k
    found = run(ort_ops.grad(model, wrt="w"), {"w": w, "k": k, "x": x})["w_grad"]
    assert_close(found, wins(p, x) * k, 5e-3)


@pytest.mark.parametrize("axes", [(2,), (0,), (0, 2)], ids=str)
@pytest.mark.parametrize(("op_type", "extreme"), [("ReduceMax", np.max), ("ReduceMin", np.min)])
def test_a_float16_extreme_of_a_product_trains(op_type, extreme, axes):
    """The same in a step, where the readers are regions."""
    model = parse(f"""g(float16[n, 1, 4] x) => (float16[a, 2, b] y) {{
        axes = Constant<value_ints = {list(axes)}>()
        p = MatMul(w, x)
        y = {op_type}(p, axes)
    }}""")
    w, x = np.array([[0.68], [0.72]], np.float16), RANDOM.uniform(1, 2, (50, 1, 4)).astype(np.float16)
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    winners = extreme(x.astype(np.float64), axes, keepdims=True).repeat(2, 1)
    one = ort_ops.Trainer(model, "cpu", loss=lambda y, target: y * target, optimizer=ort_ops.optim.SGD(1))
    one.step({"x": x, "target": np.full(winners.shape, 0.5, np.float16)})
    assert_close(w - one.weights()["w"], np.full(w.shape, winners.mean() / 4), 5e-3)


def test_the_graph_optimisers_survive_a_float16_convolution_of_one_channel(tmp_path):
    """In a process of its own, which they would end."""
    model = parse("""g(float16[1, 1, 9, 9] x, float16[1, 1, 1, 1] w) => (float16 y) {
        c = Conv(x, w)
        s = Sin(c)
        y = ReduceSum<keepdims = 0>(s)
    }""")
    ort_ops.grad(model, wrt="w", path=tmp_path / "grad.onnx")
    assert subprocess.run([sys.executable, "-c", _OPEN, tmp_path / "grad.onnx"]).returncode == 0


@pytest.mark.parametrize(("op_type", "reduced"), [("Sum", np.sum), ("Max", np.max), ("Min", np.min)])
def test_three_operands_of_which_none_has_the_results_shape(op_type, reduced, device_backend):
    w, x = RANDOM.normal(size=(2, 1, 1, 4)).astype(np.float32), RANDOM.normal(size=(50, 6, 4)).astype(np.float32)
    g = ort_ops.Builder()
    weight, given = g.weight("w", w), g.input("x", "float32", ["n", 6, 4])
    model = g.model(loss=g.Sin(g.op(op_type, weight, given, given)).mean())
    y = reduced(np.broadcast_arrays(w, x, x), 0)
    slope = (np.cos(y) * (op_type == "Sum" or y == w)).sum((1, 2), keepdims=True) / y.size

    assert_close(run(ort_ops.grad(model), {"x": x}, device_backend)["w_grad"], slope, 1e-5)
    trainer = ort_ops.Trainer(model, device_backend, loss=None, optimizer=ort_ops.optim.SGD(1.0))
    assert trainer.evaluate({"x": x}, 50)["loss"] == pytest.approx(np.sin(y).mean(), abs=1e-6)
    trainer.step({"x": x})
    assert_close(trainer.weights()["w"], w - slope, 1e-5)
