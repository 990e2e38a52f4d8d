import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ort_ops
from tests.helpers import assert_same_bits, initializers, load, normal, predict, trainer
from tests.support import parse

X = normal(64, 32, seed=9)
FIRST, SECOND = normal(32, 16) / 6, normal(16, 4, seed=1) / 4
BATCH = {"x": X, "target": np.tanh(X[:, :4])}
LORA = ort_ops.LoRA(rank=2, alpha=4)


def two_layers(product=lambda g, x: g.MatMul(x, g.weight("first", FIRST), name="/in/MatMul")):
    g = ort_ops.Builder()
    hidden = g.Tanh(product(g, g.input("x", "float32", ["n", 32])))
    return g.model(y=g.MatMul(hidden, g.weight("second", SECOND), name="/out/MatMul"))


def adapted_by_numpy(weights):
    first, second = (
        2 * weights[f"{layer}.MatMul.lora_A"] @ weights[f"{layer}.MatMul.lora_B"] for layer in ("in", "out")
    )
    return np.tanh(X @ (FIRST + first)) @ (SECOND + second)


def trained(model, backend="standard", steps=5, **options):
    one = trainer(model, backend, loss="mse", **{"lr": 0.05, "lora": LORA, **options})
    return one, [float(one.step(BATCH)) for _ in range(steps)]


@pytest.mark.parametrize(
    "product",
    [
        lambda g, x: g.MatMul(x, g.weight("first", FIRST), name="/in/MatMul"),
        lambda g, x: g.MatMul(x, g.Transpose(g.weight("first", FIRST.T)), name="/in/MatMul"),
        lambda g, x: g.Gemm(x, g.weight("first", FIRST.T * 2), transB=1, alpha=0.5, name="/in/MatMul"),
        lambda g, x: g.Gemm(g.Transpose(x), g.weight("first", FIRST), transA=1, name="/in/MatMul"),
    ],
    ids=["MatMul", "Transpose", "Gemm", "Gemm with transA"],
)
def test_adapters_train_alone_and_are_merged_on_export(product, device_backend):
    model = two_layers(product)
    one, losses = trained(model, device_backend)
    assert losses[0] == pytest.approx(((np.tanh(X @ FIRST) @ SECOND - BATCH["target"]) ** 2).mean(), rel=1e-5)
    assert losses[-1] < 0.8 * losses[0]
    assert all(".lora_" in name for name in one.weights())

    exported = one.export()
    onnx.checker.check_model(exported, full_check=True)
    assert [(n.op_type, n.input, n.output) for n in exported.graph.node] == [
        (n.op_type, n.input, n.output) for n in model.graph.node
    ]
    assert initializers(exported).keys() == {"first", "second"}
    np.testing.assert_allclose(predict(exported, x=X), adapted_by_numpy(one.weights()), atol=1e-5)
    assert exported == one.export()  # merging left the trainer's own base alone


def test_merging_leaves_the_other_readers_of_a_shared_matrix_alone():
    def product(g, x):
        shared = g.weight("first", FIRST / 2)
        return g.MatMul(x, shared, name="/in/MatMul") + g.MatMul(x, shared, name="/other/MatMul")

    one, _ = trained(two_layers(product), lora=ort_ops.LoRA(["in.*", "second"], rank=2, alpha=4))
    np.testing.assert_allclose(predict(one.export(), x=X), adapted_by_numpy(one.weights()), atol=1e-5)


def weights_only(source, target):
    model = onnx.load(source)
    for tensor in list(model.graph.initializer):
        array, name = numpy_helper.to_array(tensor), tensor.name
        scale = np.abs(array).max() / 127
        tensor.CopyFrom(numpy_helper.from_array(np.round(array / scale).astype(np.int8), f"{name}_q"))
        model.graph.initializer.append(numpy_helper.from_array(np.array(scale), f"{name}_scale"))
        model.graph.node.insert(0, helper.make_node("DequantizeLinear", [f"{name}_q", f"{name}_scale"], [name]))
    onnx.save(model, target)


def four_bits(source, target):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=16)
    quantiser.process()
    onnx.save(quantiser.model.model, target)


def dynamic(source, target):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, target, per_channel=True, reduce_range=True)


def static(source, target):
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    class Reader(CalibrationDataReader):
        samples = iter([{"x": X * 1.5}])

        def get_next(self):
            return next(self.samples, None)

    quantize_static(source, target, Reader(), reduce_range=True)


@pytest.mark.parametrize("quantise", [weights_only, four_bits, dynamic, static])
def test_adapters_on_a_quantised_base_follow_those_on_the_float_one(quantise, tmp_path, device_backend):
    onnx.save(two_layers(), tmp_path / "float.onnx")
    quantise(tmp_path / "float.onnx", path := tmp_path / "quantised.onnx")
    options = {"optimizer": "sgd", "lr": 0.5, "steps": 20}
    (one, losses), (exact, expected) = trained(path, device_backend, **options), trained(two_layers(), **options)
    np.testing.assert_allclose(losses, expected, rtol=0.1)
    for found, wanted in zip(one.weights().values(), exact.weights().values(), strict=True):
        assert np.linalg.norm(found - wanted) < 0.25 * np.linalg.norm(wanted)

    one.save(tmp_path / "run")
    exported, base = load(tmp_path / "run").export(), initializers(onnx.load(path))
    onnx.checker.check_model(exported, full_check=True)
    assert_same_bits(initializers(exported), base | one.weights())
    assert ((predict(exported, x=X) - BATCH["target"]) ** 2).mean() == pytest.approx(
        one.evaluate([BATCH])["loss"], rel=0.02
    )


def test_full_training_through_rounded_activations_points_to_lora(tmp_path):
    onnx.save(
        two_layers(lambda g, x: (x + g.weight("shift", normal(32))) @ g.weight("first", FIRST)), tmp_path / "f.onnx"
    )
    dynamic(tmp_path / "f.onnx", tmp_path / "q.onnx")
    with pytest.raises(ort_ops.Error, match="Train adapters with `lora`"):
        trainer(tmp_path / "q.onnx", loss="mse")


def test_a_new_head_and_what_trainable_names_train_in_full_beside_the_adapters():
    one = trainer(ort_ops.add_head(two_layers(), 3), loss="cross_entropy", lora="in.*", trainable="second")
    assert set(one.weights()) == {"in.MatMul.lora_A", "in.MatMul.lora_B", "second", "head.weight", "head.bias"}


def test_bad_adapter_settings_are_named():
    with pytest.raises(ort_ops.Error, match=r"'\*query\*', which matches no product"):
        trainer(two_layers(), loss="mse", lora="*query*")
    with pytest.raises(ort_ops.Error, match="rank is 0"):
        ort_ops.LoRA(rank=0)


def test_adapters_that_would_round_away_stay_as_nodes():
    g = ort_ops.Builder()
    x = normal(64, 16)
    model = g.model(
        y=g.input("x", "float32", ["n", 16]) @ g.weight("w", normal(16, 16, dtype=ml_dtypes.bfloat16)).astype("float32")
    )
    one, before = trainer(model, loss="mse", lora="*", lr=1e-3), predict(model, x=x)
    one.step({"x": x, "target": before + x})
    learnt = predict(one.export(merge=False), x=x) - before
    with pytest.warns(UserWarning, match=r"would round away up to [6-9]\d% of what 1 adapter learnt"):
        np.testing.assert_array_equal(predict(one.export(), x=x) - before, learnt)
    with pytest.warns(UserWarning, match="has rounded away"):
        merged = one.export(merge=True)
    assert set(initializers(merged)) == {"w"}
    assert np.linalg.norm(predict(merged, x=x) - before - learnt) > 0.6 * np.linalg.norm(learnt)

    one.lr = 0.1
    for _ in range(3):
        one.step({"x": x, "target": before + x})
    with warnings.catch_warnings(action="error"):
        assert set(initializers(one.export())) == {"w"}


@pytest.mark.parametrize("options", [{}, {"lora": "*"}])
def test_the_advice_for_an_integer_model_can_be_followed(options):
    model = parse("""m (float[n, 2] x) => (float[n, 2] y) <float s = {0.1}, uint8 z = {128}, uint8[2, 2] w = {1, 2, 3, 4}> {
        a = QuantizeLinear(x, s, z) b = QLinearMatMul(a, s, z, w, s, z, s, z) y = DequantizeLinear(b, s, z) }""")
    with pytest.raises(ort_ops.Error, match=r"qat=True.*add_head"):
        trainer(model, loss="mse", **options)
    assert set(trainer(model, loss="mse", qat=True).weights()) == {"w.float"}
    assert set(trainer(ort_ops.add_head(model, 2), loss="mse").weights()) == {"head.weight", "head.bias"}


@pytest.mark.parametrize("rank", [1, 2])
def test_an_adapter_on_a_convolution_merges_into_its_kernel(rank, device_backend):
    g, x = ort_ops.Builder(), normal(4, 3, *[9] * rank)
    spacing = {"strides": [2] * rank, "pads": [1, 2] * rank, "dilations": [2] * rank}
    kernel, bias = g.weight("w", normal(5, 3, *[3] * rank)), g.weight("b", normal(5))
    model = g.model(y=g.Conv(g.input("x", "float32", ["n", *x.shape[1:]]), kernel, bias, **spacing))
    before = predict(model, x=x)
    one = trainer(model, device_backend, loss="mse", lora=ort_ops.LoRA(["w"], rank=2), lr=0.05)
    one.fit((x, before * 0), 10, progress=False)
    merged = one.export()
    assert [node.op_type for node in merged.graph.node] == ["Conv"]
    assert np.linalg.matrix_rank((initializers(merged)["w"] - initializers(model)["w"]).reshape(5, -1), 1e-4) == 2
    np.testing.assert_allclose(predict(merged, x=x), one.predict({"x": x})["y"], atol=1e-4)
    assert np.mean(predict(merged, x=x) ** 2) < 0.8 * np.mean(before**2)
