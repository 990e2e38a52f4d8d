"""Single steps: bad batches, types, and exports."""

import numpy as np
import onnx
import pytest

import ort_ops
from tests.helpers import (
    assert_same_bits,
    classification,
    initializers,
    linear,
    load,
    network,
    normal,
    plain_session,
    predict,
    regression,
    trainer,
)
from tests.support import parse

GOOD = classification(rows=4)


def test_the_loss_is_that_before_the_update_and_acts_as_a_number(backend):
    batch = regression()
    expected = ((batch["x"] @ initializers(linear())["w"] - batch["target"]) ** 2).mean()
    one = trainer(linear(), backend, loss="mse", lr=0.1)
    first, second = one.step(batch), one.step(batch)
    assert float(first) == pytest.approx(expected)
    assert f"{first:.2f}" == f"{expected:.2f}"
    assert 0 < second < first
    assert np.mean([first, second]) == (float(first) + float(second)) / 2


BAD_BATCHES = [
    ({"x": GOOD["x"]}, "lacks 'target'"),
    ({"x": GOOD["x"], "targets": GOOD["target"]}, "has 'targets'.*Did you mean 'target'"),
    ({**GOOD, "sample_weight": np.ones(4)}, "sample_weight=True"),
    ({**GOOD, "x": normal(4, 2)}, r"'x' has shape \[4, 2\], but the model needs \[n, 3\]"),
    ({**GOOD, "target": [0, 1]}, "size n is 2, but 'x' makes that 4"),
    ({**GOOD, "target": np.eye(4, 3)}, "not one-hot"),
    ({**GOOD, "target": [0, 1.5, 1, 1]}, r"target\[1\] is 1.5"),
    ({**GOOD, "target": [0, 1, 3, -1]}, r"target\[2\] is 3, but labels must be from 0 to 2"),
    ({**GOOD, "target": ["a", "b", "c", "a"]}, "Pass labels="),
    ({**GOOD, "x": [[1, 2, 3], [4]]}, "not a rectangular array"),
    ({**GOOD, "x": np.full((4, 3), "1")}, "holds text"),
    ({**GOOD, "x": np.full((4, 3), 1e300)}, "float32 cannot hold"),
    ({**GOOD, "x": np.full((4, 3), np.nan)}, "The loss is nan"),
    (GOOD["x"], "A batch is a dict"),
]


def test_a_bad_batch_raises_with_the_step_and_training_goes_on_as_if_it_had_never_come(device_backend):
    troubled, calm = (trainer(network(), device_backend, loss="cross_entropy") for _ in range(2))
    for number, (batch, message) in enumerate(BAD_BATCHES, 1):
        with pytest.raises(ort_ops.Error, match=f"^Step {number}: .*{message}"):
            float(troubled.step(batch))
        assert troubled.step(GOOD) == calm.step(GOOD)
    assert_same_bits(troubled.weights(), calm.weights())


def test_a_non_finite_gradient_names_its_weight_though_the_loss_is_finite(device_backend):
    g = ort_ops.Builder()
    model = g.model(y=g.weight("fine", [1.0]) + g.Sqrt(g.input("x", "float32", ["n"]) * g.weight("steep", [1.0])))
    one = trainer(model, device_backend, loss=None)
    with pytest.raises(ort_ops.Error, match="Step 1: The gradient of 'steep' is not finite"):
        float(one.step({"x": [1.0, 0.0]}))
    assert_same_bits(one.weights(), initializers(model))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1, -1], r"Y\[2\] is -1, but labels must be 0 or 1. Convert"),
        ([0, 2, 1], r"Y\[1\] is 2, but labels must be 0 or 1.$"),
    ],
)
def test_bad_labels_give_one_message_on_every_back_end(labels, message, backend):
    one = trainer(linear(), backend, loss="modified_huber")
    with pytest.raises(ort_ops.Error, match=f"^Step 1: ModifiedHuberLoss 'loss': {message}"):
        float(one.step({"x": normal(3, 3), "target": labels}))
    assert_same_bits(one.weights(), initializers(linear()))


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 0, 2], r"Offsets\[0\] is 1, but offsets must start at 0"),
        ([0, -1, 3], "never decrease"),
        ([0, 1, 9], "number of rows, 3"),
    ],
)
def test_bad_offsets_are_reported_even_where_max_swallows_the_nan(offsets, message, backend):
    g = ort_ops.Builder()
    rows, bounds = g.input("rows", "float32", ["r", 2]), g.input("offsets", "int64", [3])
    spread = ort_ops.ops.sequence_expand(g.weight("w", normal(2, 2)), bounds, rows, name="attend")
    one = trainer(g.model(y=g.Max(rows, spread)), backend, loss=None)
    with pytest.raises(ort_ops.Error, match=f"^Step 1: SequenceExpand 'attend': .*{message}"):
        float(one.step({"rows": normal(3, 2), "offsets": offsets}))
    assert_same_bits(one.weights(), {"w": normal(2, 2)})
    assert np.isfinite(float(one.step({"rows": normal(3, 2), "offsets": [0, 1, 3]})))


def test_a_token_beyond_a_frozen_table_is_an_error(device_backend):
    g = ort_ops.Builder()
    rows = g.Gather(g.weight("table", normal(5, 2)), g.input("ids", "int64", ["n"]), name="embed")
    one = trainer(g.model(y=rows * g.weight("w", normal(2))), device_backend, loss=None, frozen="table")
    with pytest.raises(ort_ops.Error, match=r"Step 1: Gather 'embed': .*7"):
        float(one.step({"ids": [1, 7]}))


def test_other_types_are_converted_to_the_models():
    given, exact = (trainer(network(), loss="cross_entropy") for _ in range(2))
    strided = np.asfortranarray(GOOD["x"].astype(">f8"))
    assert given.step({"x": strided, "target": GOOD["target"].astype(np.int32)}) == exact.step(GOOD)
    assert given.step((GOOD["x"].tolist(), GOOD["target"].astype(np.float64))) == exact.step(GOOD)


def test_bfloat16_inputs_and_weights_train(device_backend):
    g = ort_ops.Builder()
    x, w = g.input("x", "bfloat16", ["n", 2]), g.weight("w", np.ones(2, "bfloat16"))
    one = trainer(g.model(y=ort_ops.ops.elementwise_mul(x, w)), device_backend, loss=None, optimizer="sgd", lr=1)
    assert float(one.step({"x": [[1.0, 3.0]]})) == 2
    assert_same_bits(one.weights(), {"w": np.array([0.5, -0.5], "bfloat16")})


def test_a_model_from_memory_exports_and_training_goes_on(tmp_path, device_backend):
    model, batch = linear(), regression()
    exporting, calm = (trainer(each, device_backend, loss="mse", lr=0.1) for each in (model, model.SerializeToString()))
    model.Clear()  # the trainer has its own copy
    for _ in range(2):
        exporting.export(tmp_path / "out.onnx")
        expected = ((predict(tmp_path / "out.onnx", x=batch["x"]) - batch["target"]) ** 2).mean()
        assert float(exporting.step(batch)) == float(calm.step(batch)) == pytest.approx(expected, rel=1e-5)


def test_the_export_keeps_an_old_models_opset_interface_and_metadata():
    model = parse(
        """m (float[n, 2] x, float[2] w) => (float[n, 2] y, float[n, 2] z) <float[2] w = {1, 2}>
        { y = Mul(x, w) z = Neg(x) }""",
        9,
    )
    onnx.helper.set_model_props(model, {"author": "me"})
    for version in (3, 7):  # before 4, an initializer had to be an input too
        model.ir_version = version
        one = trainer(model, loss=None, optimizer="sgd", lr=1)
        one.step({"x": [[2.0, 4.0]]})
        exported = one.export()
        onnx.checker.check_model(exported, full_check=True)
        assert (exported.opset_import, exported.metadata_props) == (model.opset_import, model.metadata_props)
        assert exported.graph.output == model.graph.output
        assert [port.name for port in plain_session(exported).get_inputs()] == ["x"]
        assert predict(exported, x=np.ones((1, 2), np.float32)).tolist() == [[0, 0]]


@pytest.mark.parametrize("external", [False, True])
def test_no_export_overwrites_the_input_unasked(tmp_path, external):
    path, batch = tmp_path / "model.onnx", regression(inputs=400)
    onnx.save(linear(inputs=400), path, save_as_external_data=external, location="model.onnx.data")
    (tmp_path / "link.onnx").symlink_to(path)
    before, one = path.read_bytes(), trainer(path, loss="mse", frozen="w")
    one.step(batch)
    one.save(tmp_path / "run")
    for each, name in ((one, "model.onnx"), (one, "link.onnx"), (load(tmp_path / "run"), "model.onnx")):
        with pytest.raises(ort_ops.Error, match="overwrite=True"):
            each.export(tmp_path / name)
    assert path.read_bytes() == before

    for _ in range(2):
        one.export(path, overwrite=True)
        expected = ((predict(path, x=batch["x"]) - batch["target"]) ** 2).mean()
        assert float(one.step(batch)) == pytest.approx(expected, rel=1e-5)


def test_a_model_may_use_a_steps_names_inside():
    model = parse("""m (float[n, 1] x) => (float[n, 1] status) <float[1, 1] w = {2}>
        { target = Relu(x) loss = MatMul(target, w) status = Neg(loss) }""")
    one, batch = trainer(model, loss="mse"), {"x": [[1.0]], "target": [[1.0]]}
    assert one.evaluate([batch])["loss"] == float(one.step(batch)) == 9
    assert [node.output[0] for node in one.export().graph.node] == ["target", "loss", "status"]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("(float[n] x) => () <float[1] w = {1}> { y = Mul(x, w) }", "has no outputs"),
        ("(float[n, 1] x) => (float[n, 1] y) <float[1] w = {1}> { y = BatchNormalization(x, w) }", "but needs 5"),
        ("(string[n] x) => (float[n] y) <float[1] w = {1}> { f = Cast<to = 1>(x) y = Mul(f, w) }", "only tensors of"),
        ("(float[n, 2] x) => (int64[n, 1] y) <float[1] w = {1}> { f = Mul(x, w) y = ArgMax(f) }", "needs a float"),
    ],
)
def test_a_model_that_cannot_train_says_why(graph, message):
    with pytest.raises(ort_ops.Error, match=message):
        trainer(parse(f"m {graph}"), loss="mse")


def test_a_domain_that_the_file_lists_and_never_uses_is_no_obstacle(tmp_path):
    model = linear()
    model.opset_import.add(domain="ai.ort_ops", version=1000)
    one = trainer(model, "cpu", loss="smooth_l1")
    one.fit(regression(), checkpoint=tmp_path, progress=False)
    assert ort_ops.Trainer.load(tmp_path).export().opset_import == model.opset_import
