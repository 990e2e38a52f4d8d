"""Models that take one example at a time."""

import numpy as np
import pytest

import ort_ops
from ort_ops.onnx_io import export
from tests.helpers import assert_same_bits, initializers, load, normal, plain_session, trainer

# Each takes [1, 4, 6], and is wrong on a batch as it stands, or would be if its constants were simply freed.
BODIES = {
    "constant reshape": lambda g, x: x.reshape(1, 24),
    "batch folded away": lambda g, x: (x.reshape(4, 6) @ normal(6, 6)).reshape(1, -1),
    "batch moved": lambda g, x: g.Softmax(x.transpose(1, 0, 2), axis=0).transpose(1, 2, 0),
    "squeezed": lambda g, x: g.Unsqueeze(g.Squeeze(x).transpose() @ normal(4, 3), [0]),
    "class token": lambda g, x: g.Concat(g.constant(normal(1, 1, 6)), x, axis=1),
    "stacked on the batch axis": lambda g, x: g.Concat(x, x * x, axis=0).reshape(1, 8, 6),
    "reduced whole": lambda g, x: x / (x * x).sum(),
    "heads": lambda g, x: (g.Softmax((h := x.reshape(2, 4, 3)) @ h.transpose(0, 2, 1)) @ h).reshape(1, 24),
    "convolution": lambda g, x: g.GlobalAveragePool(g.Conv(x, normal(5, 4, 3))).reshape(1, 5),
    "resized to sizes": lambda g, x: g.Resize(x[None], None, None, g.constant([1, 1, 8, 12]), mode="linear"),
    "padded and sliced": lambda g, x: g.Pad(x[0], g.constant([1, 0, 0, 2]))[None, ::2, 1:],
    "gathered": lambda g, x: g.Gather(x[0], g.ArgMax(x[0], axis=0, keepdims=0), axis=0)[None],
    "tiled": lambda g, x: g.Tile(x, g.constant([2, 1, 2])).reshape(1, -1),
    "expanded": lambda g, x: g.Expand(x[:, :1], g.constant([1, 3, 6])),
    "sized by its shape": lambda g, x: g.Reshape(x, g.Concat(g.Shape(x)[:1], g.constant([-1]), axis=0)),
    "normalised": lambda g, x: g.LayerNormalization(x, normal(1, 4, 6), axis=0),
    "recurrent": lambda g, x: g.LSTM(x.transpose(1, 0, 2), normal(1, 12, 6), normal(1, 12, 3), hidden_size=3)[1],
    "sorted": lambda g, x: g.node("TopK", [x[0], g.constant([2])], {"axis": 0}, 2).outputs[0][None],
    "running sum": lambda g, x: g.CumSum(x.reshape(24), g.constant(0))[None],
    "einsum": lambda g, x: g.Einsum(x, x, equation="bij,ckj->ik")[None],
    "product with a vector": lambda g, x: (x[0, 0] @ x[0].transpose())[None],
}


def one_row(body, shape=(1, 4, 6)):
    g = ort_ops.Builder()
    return g.model(y=body(g, g.Tanh(g.input("x", "float32", shape) * g.weight("w", normal(4, 6, seed=1)))))


def row_by_row(model, rows):
    session = plain_session(model)
    return [session.run(None, {"x": row})[0] for row in rows]


@pytest.mark.parametrize("name", BODIES)
def test_a_batch_gives_the_mean_of_its_rows(name, device_backend):
    model, x = one_row(BODIES[name]), normal(3, 4, 6, seed=2)
    y = np.concatenate(row_by_row(model, x[:, None]))
    target, direction = normal(*y.shape, seed=3), normal(4, 6, seed=4)

    def loss_at(step):
        moved = type(model).FromString(model.SerializeToString())
        weight = next(each for each in moved.graph.initializer if each.name == "w")
        weight.raw_data = (initializers(model)["w"] + np.float32(step) * direction).tobytes()
        return np.mean((np.concatenate(row_by_row(moved, x[:, None])) - target.astype(np.float64)) ** 2)

    one = trainer(model, device_backend, loss="mse", optimizer="sgd", lr=1.0, trainable="w")
    np.testing.assert_allclose(one.predict({"x": x})["y"], y, rtol=1e-4, atol=1e-5)
    assert float(one.step((x, target))) == pytest.approx(loss_at(0), rel=1e-5)
    slope = ((initializers(model)["w"] - one.weights()["w"]) * direction).sum()
    assert slope == pytest.approx((loss_at(1e-3) - loss_at(-1e-3)) / 2e-3, rel=0.02, abs=2e-3)


def test_the_export_differs_from_the_file_in_its_weights_alone(tmp_path):
    model, x = one_row(BODIES["constant reshape"]), normal(7, 4, 6)
    one = trainer(model, loss="mse")
    one.fit((x, normal(7, 24)), batch_size=4, checkpoint=tmp_path, progress=False)
    exported = load(tmp_path).export()
    for part in ("input", "output", "node"):
        assert getattr(exported.graph, part) == getattr(model.graph, part)
    assert exported.opset_import == model.opset_import
    found = np.concatenate(row_by_row(exported, x[:, None]))
    np.testing.assert_allclose(found, load(tmp_path).predict({"x": x})["y"], atol=1e-6)
    assert abs(found - np.concatenate(row_by_row(model, x[:, None]))).max() > 1e-4


def test_an_input_without_a_batch_axis_takes_one_example_or_many(tmp_path):
    model = one_row(lambda g, x: g.Softmax(x, axis=0).reshape(24), (4, 6))
    x, target = normal(5, 4, 6), normal(5, 24, seed=1)
    losses = ((np.stack(row_by_row(model, x)) - target) ** 2).mean(1)
    assert float(trainer(model, loss="mse").step((x[0], target[0]))) == pytest.approx(losses[0], rel=1e-5)
    one = trainer(model, loss="mse")
    assert one.evaluate((x, target), 2)["loss"] == pytest.approx(losses.mean(), rel=1e-5)
    assert float(one.step((x, target))) == pytest.approx(losses.mean(), rel=1e-5)
    one.save(tmp_path)
    resumed = load(tmp_path)
    for each in (one, resumed):
        each.fit((x, target), batch_size=2, progress=False)
    assert_same_bits(resumed.weights(), one.weights())
    assert one.export().graph.input == model.graph.input


def test_a_batch_axis_that_was_only_renamed_is_freed_inside():
    model, x = one_row(BODIES["constant reshape"]), normal(3, 4, 6)
    expected = np.concatenate(row_by_row(model, x[:, None]))
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = "batch"
    np.testing.assert_allclose(trainer(model, loss="mse").predict({"x": x})["y"], expected, atol=1e-6)


def test_a_model_that_cannot_be_freed_says_why_and_still_takes_one_row():
    model = one_row(lambda g, x: g.Compress(x.reshape(24), x.reshape(24) > 0).sum(keepdims=True))
    one = trainer(model, loss="mse")
    assert float(one.step((normal(1, 4, 6), [0.0]))) > 0
    with pytest.raises(ort_ops.Error, match="cannot be made to take batches"):
        one.step((normal(2, 4, 6), [0.0, 1.0]))


def test_the_rows_that_are_made_up_for_the_check_stay_small(monkeypatch):
    """With three open sizes of 224, one would take 6 GB."""
    sizes, run = [], export.run
    monkeypatch.setattr(
        export, "run", lambda g, outputs, rows: sizes.append(rows[0]["x"].size) or run(g, outputs, rows)
    )
    g = ort_ops.Builder()
    trainer(g.model(y=g.input("x", "float32", [1, "a", "b", 129, "c"]) * g.weight("w", normal(129, 1))), loss="mse")
    assert 0 < max(sizes) <= 3 * 2**20
