"""Quantisation-aware training, on what ONNX Runtime's quantiser writes."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime import quantization

import ort_ops
from ort_ops.ir.table import RULES
from tests.helpers import assert_same_bits, initializers, load, loss_and_gradients, normal, predict, trainer
from tests.support import parse

X = normal(64, 2, 6, 6, seed=9)


def network(rows="n"):
    g = ort_ops.Builder()
    x = g.input("x", "float32", [rows, 2, 6, 6])
    first = g.Relu(g.Conv(x, g.weight("a", normal(4, 2, 3, 3) / 3), g.weight("a_bias", normal(4)), pads=[1] * 4))
    second = g.LeakyRelu(g.Conv(first, g.weight("b", normal(4, 1, 3, 3) / 3), pads=[1] * 4, group=4))
    mixed = g.Concat(first + second, first * g.Sigmoid(second), axis=1)
    pooled = g.GlobalAveragePool(g.MaxPool(mixed, kernel_shape=[2, 2], strides=[2, 2])).reshape(
        -1 if rows == "n" else 1, 8
    )
    hidden = g.Gemm(pooled, g.weight("c", normal(6, 8) / 3), g.weight("c_bias", normal(6)), transB=1)
    return g.model(y=hidden @ g.weight("d", normal(6, 3) / 2))


def quantised(model, folder, **options):
    class Calibration(quantization.CalibrationDataReader):
        rows = iter(X[:, None])

        def get_next(self):
            return next(({"x": row} for row in self.rows), None)

    quantization.quantize_static(model, folder / "int8.onnx", Calibration(), **options)
    return onnx.load(folder / "int8.onnx")


def run_exactly(model, folder):
    """Its output, and the operators that ran. Without VNNI, the default kernels saturate pairs of products."""
    options = ort.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.optimized_model_filepath, options.log_severity_level = str(folder / "ran.onnx"), 3
    session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    found = np.concatenate([session.run(None, {"x": row})[0] for row in X[:, None]])
    return found, Counter(node.op_type for node in onnx.load(folder / "ran.onnx").graph.node)


@pytest.mark.parametrize("rows", ["n", 1])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", [quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator], ids=str)
def test_an_integer_model_learns_and_stays_one(form, per_channel, rows, device_backend, tmp_path):
    options = {"quant_format": form, "per_channel": per_channel, "activation_type": quantization.QuantType.QUInt8}
    model = quantised(network(rows), tmp_path, **options)
    before, kernels = run_exactly(model, tmp_path)
    step, target = np.diff(np.unique(before)).min(), before[:, [1, 0, 2]] * 0.2 + before * 0.6
    one = trainer(model, device_backend, loss="mse", qat=True, lr=0.003)
    assert_same_bits(initializers(one.export()), initializers(model))
    assert abs(one.predict({"x": X})["y"] - before).mean() < 0.2 * step

    one.fit((X, target), 40, 64, checkpoint=tmp_path / "run", progress=False)

    exported = load(tmp_path / "run").export()
    after, kernels_after = run_exactly(exported, tmp_path)
    assert kernels_after == kernels
    assert kernels["QLinearConv"] == 2
    assert {k: v.dtype for k, v in initializers(exported).items()} == {
        k: v.dtype for k, v in initializers(model).items()
    }
    assert abs(one.predict({"x": X})["y"] - after).mean() < 0.2 * step
    assert np.mean((after - target) ** 2) < 0.3 * np.mean((before - target) ** 2)


def test_gradients_are_those_of_pytorchs_fake_quantisation():
    torch = pytest.importorskip("torch")
    model = parse("""m (float[n, 2] x) => (float[n, 3] y)
        <int8[2, 3] w = {-127, 20, 3, 40, -5, 127}, float[3] ws = {0.01, 0.02, 0.005}, int8[3] wz = {0, 0, 0},
         float s = {0.008}, uint8 z = {100}> {
        real = DequantizeLinear<axis = 1>(w, ws, wz)  h = MatMul(x, real)
        q = QuantizeLinear(h, s, z)  y = DequantizeLinear(q, s, z) }""")
    x, target, scales = normal(16, 2), normal(16, 3, seed=1), torch.tensor([0.01, 0.02, 0.005])
    w = (torch.tensor(initializers(model)["w"]) * scales).requires_grad_()
    real = torch.fake_quantize_per_channel_affine(w, scales, torch.zeros(3, dtype=torch.int32), 1, -127, 127)
    y = torch.fake_quantize_per_tensor_affine(torch.tensor(x) @ real, 0.008, 100, 0, 255)
    (expected := torch.nn.functional.mse_loss(y, torch.tensor(target))).backward()
    loss, gradients = loss_and_gradients(model, (x, target), loss="mse", qat=True)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(gradients["w.float"], w.grad, atol=1e-5)


@pytest.mark.parametrize("qat", [False, True])
def test_a_users_rule_for_quantize_linear_wins(qat):
    model = parse("""m (float[n, 2] x) => (float[n, 2] y) <float[2] w = {1, 2}, float s = {0.5}, uint8 z = {128}> {
        h = Mul(x, w)  q = QuantizeLinear(h, s, z)  y = DequantizeLinear(q, s, z) }""")
    batch = normal(6, 2), normal(6, 2, seed=1)
    usual = loss_and_gradients(model, batch, loss="mse", qat=True)[1]["w"]
    try:
        ort_ops.rule("QuantizeLinear")(lambda node, dy: [dy * 3 / node.inputs[1], None, None])
        own = loss_and_gradients(model, batch, loss="mse", qat=qat)[1]["w"]
    finally:
        RULES.pop(("", "QuantizeLinear"))
    assert abs(usual).min() > 0.01
    np.testing.assert_allclose(own, 3 * usual, rtol=1e-5)


def test_models_that_qat_cannot_train_are_named(tmp_path):
    with pytest.raises(ort_ops.Error, match="no QDQ or QLinear nodes"):
        trainer(network(), loss="mse", qat=True)
    quantization.quantize_dynamic(network(), tmp_path / "dynamic.onnx", op_types_to_quantize=["MatMul"])
    assert predict(tmp_path / "dynamic.onnx", x=X).shape == (64, 3)
    with pytest.raises(ort_ops.Error, match="finds them as it runs"):
        trainer(tmp_path / "dynamic.onnx", loss="mse", qat=True)
