"""Small models and data that the training tests share."""

import numpy as np
import onnx
import onnxruntime as ort

import ort_ops


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.RandomState(seed).standard_normal(shape).astype(dtype)


def trainer(model, backend="standard", **options):
    return ort_ops.Trainer(model, backend, threads=1, **options)


def load(path, backend="standard"):
    return ort_ops.Trainer.load(path, backend, threads=1)


def linear(inputs=3, outputs=1, dtype="float32", rows="n"):
    g = ort_ops.Builder()
    x = g.input("x", dtype, [rows, inputs])
    return g.model(y=x @ g.weight("w", normal(inputs, outputs, dtype=dtype)) + g.weight("b", np.zeros(outputs, dtype)))


def bare_weight(start):
    """A model whose output is its weight `w`, plus the input `x` of the same shape."""
    g = ort_ops.Builder()
    return g.model(y=g.input("x", start.dtype, start.shape) + g.weight("w", start))


def network():
    """Three features to three classes, through BatchNormalization and Dropout."""
    g = ort_ops.Builder()
    hidden = g.MatMul(g.input("x", "float32", ["n", 3]), g.weight("first.weight", normal(3, 8)), name="/first/MatMul")
    starts = {"scale": 1 + normal(8, seed=1) / 9, "shift": normal(8, seed=2), "mean": [0.0] * 8, "var": [1.0] * 8}
    hidden = g.BatchNormalization(hidden, *(g.weight(f"norm.{k}", v) for k, v in starts.items()), name="/norm/BN")
    hidden = g.Dropout(g.Tanh(hidden), np.float32(0.25))
    return g.model(logits=g.MatMul(hidden, g.weight("onnx::MatMul_7", normal(8, 3, seed=3)), name="/last/MatMul"))


def regression(rows=20, inputs=3):
    x = normal(rows, inputs, seed=5)
    return {"x": x, "target": x.sum(1, keepdims=True)}


def classification(rows=50):
    x = normal(rows, 3, seed=6)
    return {"x": x, "target": x.argmax(1)}


def initializers(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def plain_session(model):
    """ONNX Runtime without any of our code."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, providers=["CPUExecutionProvider"])


def predict(model, **feeds):
    return plain_session(model).run(None, feeds)[0]


def loss_and_gradients(model, batch, backend="standard", **options):
    """From one step of plain gradient descent at a rate of 1."""
    one = trainer(model, backend, optimizer="sgd", lr=1.0, **options)
    before = one.weights()
    loss = float(one.step(batch))
    return loss, {name: before[name] - after for name, after in one.weights().items()}


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, err_msg=name, strict=True)


def stack(layers=4, width=16, dropout=0.0):
    """Tokens to a score for each of 11 classes, through residual layers."""
    g = ort_ops.Builder(20)
    hidden = g.weight("table", normal(11, width))[g.input("x", "int64", ["n", "length"])]
    for layer in range(layers):
        scale, shift = (
            g.weight(f"{layer}.{k}", 1 + normal(width, seed=layer + 9 * len(k)) / 9) for k in ("g", "shift")
        )
        up = g.weight(f"{layer}.up", normal(width, 4 * width, seed=layer) / width**0.5)
        down = g.weight(f"{layer}.down", normal(4 * width, width, seed=layer + 50) / width)
        inner = g.Gelu(g.LayerNormalization(hidden, scale, shift) @ up)
        hidden = hidden + (g.Dropout(inner, np.float32(dropout)) if dropout else inner) @ down
    return g.model(logits=hidden @ g.weight("head", normal(width, 11, seed=99) / width))


def tokens(rows=4, length=5, seed=0):
    x = np.random.RandomState(seed).randint(0, 11, (rows, length))
    return {"x": x, "target": (x * 3 + 1) % 11}
