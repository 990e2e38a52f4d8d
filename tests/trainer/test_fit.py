import csv
import itertools
import json

import numpy as np
import onnx
import pytest

import ort_ops
from tests.helpers import assert_same_bits, classification, linear, network, predict, regression, trainer
from tests.memory import growth

DATA = classification(rows=50)


def classifier(backend="standard", **options):
    return trainer(network(), backend, loss="cross_entropy", lr=0.05, **options)


def in_batches(data, size):
    return [{k: array[start : start + size] for k, array in data.items()} for start in range(0, len(data["x"]), size)]


def test_every_kind_of_data_trains_as_the_same_steps_by_hand():
    by_hand = classifier()
    losses = [float(by_hand.step(batch)) for batch in in_batches(DATA, 16) * 2]
    batches = in_batches(DATA, 16)
    for data in (
        DATA,
        (DATA["x"], DATA["target"]),
        batches,
        [tuple(b.values()) for b in batches],
        lambda epoch: iter(batches),
    ):
        one = classifier()
        history = one.fit(data, epochs=2, batch_size=16, shuffle=False)
        assert_same_bits(one.weights(), by_hand.weights())
        assert list(history.step_losses) == losses
        assert history["step"] == [4, 8]
        assert history["loss"][0] == pytest.approx(np.average(losses[:4], weights=[16, 16, 16, 2]))


def rows_seen(seed=0, **keywords):
    """With a weight of 1 that stays, a batch of one row has that row's number as its loss."""
    g = ort_ops.Builder()
    model = g.model(y=g.input("x", "float32", ["n"]) * g.weight("w", [1.0]))
    history = trainer(model, loss=None, lr=0, seed=seed).fit({"x": np.arange(20)}, epochs=2, batch_size=1, **keywords)
    return np.reshape(history.step_losses, (2, -1)).tolist(), history


def test_shuffling_uses_each_row_once_in_an_order_set_by_seed_and_epoch():
    first, second = rows_seen()[0]
    assert sorted(first) == sorted(second) == list(range(20))
    assert sorted(first) != first != second
    assert rows_seen()[0] == [first, second] != rows_seen(seed=1)[0]


def test_held_out_rows_are_never_trained_on():
    (first, second), history = rows_seen(validation=0.25)
    held_out = set(range(20)) - {*first, *second}
    assert len(held_out) == 5
    assert history["val_loss"] == pytest.approx([np.mean(list(held_out))] * 2)


def test_a_model_with_a_fixed_batch_size_says_what_it_takes():
    one = trainer(linear(rows=8), loss="mse")
    with pytest.raises(ort_ops.Error, match="only batches of 8; export"):
        one.fit(regression(20))
    with pytest.raises(ort_ops.Error, match=r"leave 4 over. Pass drop_last"):
        one.fit(regression(20), batch_size=8)
    assert one.fit(regression(20), batch_size=8, drop_last=True)["step"] == [2]


def test_validation_and_metrics_are_those_of_the_exported_model(device_backend):
    held_out = {"x": -DATA["x"][:23], "target": np.where(np.arange(23) % 5, DATA["x"][:23].argmin(1), -100)}
    one = classifier(device_backend)
    row = one.fit(DATA, 3, 8, validation=held_out, metrics={"accuracy": "accuracy", "rows": lambda y, t: len(t)})[-1]
    counted = held_out["target"] >= 0
    logits, labels = predict(one.export(), x=held_out["x"])[counted], held_out["target"][counted]
    assert row["val_accuracy"] == pytest.approx((logits.argmax(1) == labels).mean())
    assert row["val_loss"] == pytest.approx(
        (np.log(np.exp(logits).sum(1)) - logits[np.arange(18), labels]).mean(), rel=1e-5
    )
    assert row["val_rows"] == 23


def test_metrics_without_validation_are_taken_on_the_training_data():
    one, data = trainer(linear(), loss="l1"), regression()
    row = one.fit(data, batch_size=8, metrics=["mae", "rmse"])[0]
    errors = predict(one.export(), x=data["x"]) - data["target"]
    assert [row["mae"], row["rmse"]] == pytest.approx([np.abs(errors).mean(), np.sqrt((errors**2).mean())], rel=1e-5)


def test_early_stopping_keeps_the_best_weights(device_backend):
    data = regression()
    one = trainer(linear(), device_backend, loss="mse", optimizer="sgd", lr=0.05)
    held_out = {"x": data["x"], "target": (data["target"] + predict(linear(), x=data["x"])) / 2}  # passed on the way
    losses = one.fit(data, epochs=100, validation=held_out, patience=3)["val_loss"]
    assert 0 < np.argmin(losses) == len(losses) - 4
    assert one.evaluate(held_out)["loss"] == min(losses)


def test_text_labels_are_numbered_alphabetically_and_stay_with_the_model():
    named = {"x": DATA["x"], "target": np.array(["ant", "Bee", "cat"])[DATA["target"]]}
    by_name, by_number = classifier(), classifier()
    by_name.fit(named)
    by_number.fit(DATA)
    assert_same_bits(by_name.weights(), by_number.weights())
    exported = by_name.export()
    assert by_name.labels == json.loads(exported.metadata_props[0].value) == ["ant", "Bee", "cat"]

    again = trainer(exported, loss="cross_entropy")
    assert again.evaluate([{"x": DATA["x"][:1], "target": ["CAT"]}]) == by_number.evaluate((DATA["x"][:1], [2]))
    with pytest.raises(ort_ops.Error, match=r"'cta', which is not a known label. Did you mean 'cat'"):
        again.fit({"x": DATA["x"][:1], "target": ["cta"]})


def test_labels_can_map_other_numbers_to_classes():
    data, signs = regression(), np.arange(20) % 2 * 2 - 1
    found = trainer(linear(), loss="modified_huber", labels=[-1, 1]).evaluate((data["x"], signs), metrics="accuracy")
    assert found["accuracy"] == (np.sign(predict(linear(), x=data["x"]))[:, 0] == signs).mean()


def test_fit_names_a_bad_batchs_rows_and_can_go_on_after_it():
    data, one = {"x": DATA["x"].copy(), "target": DATA["target"]}, classifier()
    data["x"][21] = np.inf
    with pytest.raises(ort_ops.Error, match=r"(?s)Step 3: The loss is nan.*batch 3 of epoch 1.*rows 20, 21, 22"):
        one.fit(data, batch_size=10, shuffle=False)
    one.fit(data, batch_size=10, shuffle=False)
    without = classifier()
    without.fit([batch for index, batch in enumerate(in_batches(data, 10)) if index != 2])
    assert_same_bits(one.weights(), without.weights())


def test_an_iterator_goes_on_where_a_bad_batch_stopped_it():
    one, batches = classifier(), iter([DATA, {"x": DATA["x"]}, DATA, DATA])
    with pytest.raises(ort_ops.Error, match="lacks 'target'"):
        one.fit(batches)
    assert one.fit(batches)["step"] == [3]


@pytest.mark.parametrize(
    ("data", "keywords", "message"),
    [
        (iter([DATA]), {"epochs": 2}, "read only once"),
        ([], {}, "gave no batch"),
        (classification(0), {}, "has no rows"),
        ({**DATA, "target": DATA["target"][:9]}, {}, "'x' has 50, 'target' has 9"),
        ([DATA], {"validation": 0.2}, "Pass separate validation data"),
        (DATA, {"validation": 20}, "share of the rows"),
        (DATA, {"validation": regression(inputs=2)}, "'x' has shape"),
        (DATA, {"patience": 2}, "needs `validation`"),
        (DATA, {"metrics": "acuracy"}, "Did you mean 'accuracy'"),
        (DATA, {"metrics": "mae"}, "suits no target"),
        (DATA, {"batch_size": 0}, "batch_size is 0"),
        (DATA, {"checkpoint_every": 5}, "needs `checkpoint`"),
    ],
)
def test_bad_arguments_are_named_before_any_step(data, keywords, message):
    one = classifier()
    with pytest.raises(ort_ops.Error, match=message):
        one.fit(data, **keywords)
    assert one.steps == 0


def test_the_history_is_saved_as_csv_and_plotted(tmp_path):
    history = classifier().fit(DATA, epochs=3, validation=0.2, metrics="accuracy")
    history.to_csv(tmp_path / "history.csv")
    with open(tmp_path / "history.csv") as file:
        assert [{k: float(v) for k, v in row.items()} for row in csv.DictReader(file)] == list(history)
    figure = history.plot(tmp_path / "history.png")
    drawn = {line.get_label(): list(line.get_ydata()) for panel in figure.axes for line in panel.lines}
    assert all(drawn[name] == history[name] for name in ("loss", "val_loss", "val_accuracy"))
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")


def test_progress_is_a_bar_a_line_or_nothing(capsys):
    shown = {}
    for progress in (True, None, False):
        classifier().fit(DATA, progress=progress)
        shown[progress] = capsys.readouterr().err
    assert "0/2" in shown[True]
    assert shown[None].startswith("epoch 1/1: loss ")
    assert shown[False] == ""


def fit_10000_steps(mark, backend):
    def batches():
        for step in range(10_001):
            if step in (1000, 10_000):
                mark()
            yield {name: array[: 2 + step % 48] for name, array in DATA.items()}

    classifier(backend).fit(batches(), progress=False)


def test_memory_stays_flat_over_10000_steps(device_backend):
    assert growth(fit_10000_steps, device_backend).item() < 2**20


def test_the_history_is_never_written_over_the_model_or_the_data(tmp_path):
    onnx.save(linear(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **regression())
    one, before = trainer(tmp_path / "model.onnx", loss="mse"), {path: path.read_bytes() for path in tmp_path.iterdir()}
    one.fit(tmp_path / "data.npz", checkpoint=tmp_path / "run")
    for each in (one, ort_ops.Trainer.load(tmp_path / "run")):
        for write, path in itertools.product((each.history.to_csv, each.history.plot, each.export), before):
            with pytest.raises(ort_ops.Error, match="would overwrite the input"):
                write(path)
    assert before == {path: path.read_bytes() for path in before}
