"""Watching and steering `fit`, predicting, and setting weights."""

import struct

import numpy as np
import onnx
import pytest

import ort_ops
from ort_ops import callbacks, optim
from ort_ops.cli import main
from tests.helpers import (
    assert_same_bits,
    classification,
    initializers,
    linear,
    load,
    network,
    normal,
    predict,
    regression,
    trainer,
)


def test_callbacks_see_every_step_and_epoch_and_can_stop():
    class Watcher(callbacks.Callback):
        losses = []  # noqa: RUF012

        def on_step(self, trainer, loss):
            self.losses.append(loss)

    rows = []
    one = trainer(linear(), loss="mse")
    stop = lambda trainer, row: rows.append(dict(row)) or row["epoch"] == 2  # noqa: E731
    history = one.fit(regression(), 5, 8, callbacks=[Watcher(), stop], progress=False)
    assert rows == list(history)
    assert len(rows) == 2
    assert Watcher.losses == pytest.approx(history.step_losses)


def test_the_rate_falls_on_a_plateau_as_in_pytorch_and_across_a_resume(tmp_path):
    torch = pytest.importorskip("torch")
    settings = {"factor": 0.5, "patience": 1, "threshold": 0.05}
    one, data = trainer(linear(), loss="l1", optimizer="sgd", lr=1.5), regression()
    fit = {"validation": data, "callbacks": callbacks.ReduceOnPlateau(**settings), "progress": False}
    one.fit(data, 7, 20, checkpoint=tmp_path, **fit)
    history = load(tmp_path).fit(data, 13, 20, **fit)
    optimiser = torch.optim.SGD([torch.zeros(1)], 1.5)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, **settings)
    for row in history:
        assert row["lr"] == pytest.approx(optimiser.param_groups[0]["lr"])
        schedule.step(row["val_loss"])
    assert history[-1]["lr"] < 0.5


def test_the_history_has_the_scheduled_rate():
    one = trainer(linear(), loss="mse", optimizer=optim.chain(optim.SGD(0.1), optim.Warmup(8)))
    history = one.fit(regression(), 5, 10, progress=False)
    assert [row["lr"] for row in history] == pytest.approx([0.1 * done / 8 for done in (1, 3, 5, 7, 8)])


@pytest.mark.parametrize(("mode", "best"), [("max", 2), ("min", 1)])
def test_early_stopping_on_a_metric_of_ones_own(mode, best):
    values, kept = iter([2, 5, 4, 3, 9]), {}
    one = trainer(linear(), loss="mse", lr=0.1)
    history = one.fit(
        regression(),
        5,
        validation=regression(4),
        metrics={"mine": lambda output, target: next(values)},
        patience=2,
        monitor="val_mine",
        mode=mode,
        callbacks=lambda trainer, row: kept.update({row["epoch"]: trainer.weights()}),
        progress=False,
    )
    assert len(history) == best + 2
    assert_same_bits(one.weights(), kept[best])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "val_accuracy", "patience": 2}, "does not measure"),
        ({"monitor": "val_mine", "patience": 2}, "mode='max'"),
        ({"callbacks": callbacks.ReduceOnPlateau("val_f1")}, "does not measure"),
        ({"callbacks": [callbacks.Callback]}, "instances"),
    ],
)
def test_what_would_fail_after_an_epoch_fails_before_it(options, message):
    one = trainer(linear(), loss="mse")
    with pytest.raises(ort_ops.Error, match=message):
        one.fit(regression(), validation=0.2, progress=False, **options)
    assert one.steps == 0


def test_tensorboard_gets_the_history(tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    log = callbacks.TensorBoard(tmp_path)
    history = trainer(linear(), loss="mse").fit(regression(), 2, 8, validation=0.2, callbacks=log, progress=False)
    records, found = next(tmp_path.iterdir()).read_bytes(), {}
    while records:  # each is a length, a checksum, an event and another checksum
        end = 12 + struct.unpack_from("<Q", records)[0]
        event, records = events.Event.FromString(records[12:end]), records[end + 4 :]
        for value in event.summary.value:
            found.setdefault(value.tag, {})[event.step] = value.simple_value
    assert found["step/loss"] == pytest.approx(dict(zip(history.steps, history.step_losses, strict=True)))
    assert found["epoch/val_loss"] == pytest.approx({row["step"]: row["val_loss"] for row in history})


def test_predict_gives_the_exports_outputs_in_order(device_backend):
    one, data = trainer(network(), device_backend, loss="cross_entropy"), classification()
    one.fit(data, 2, progress=False)
    for given in ({"x": data["x"]}, data, (data["x"],), data["x"]):
        np.testing.assert_allclose(one.predict(given, 7)["logits"], predict(one.export(), x=data["x"]), atol=1e-5)


def test_set_weights_takes_all_or_nothing(device_backend):
    one, x = trainer(linear(), device_backend, loss="mse"), normal(4, 3)
    one.set_weights({"w": [[1], [2], [3]]})
    for bad, message in (({"c": [0]}, "'c'"), ({"w": [1, 2]}, r"\[3, 1\]"), ({"w": [[np.nan]] * 3}, "w.0. is nan")):
        with pytest.raises(ort_ops.Error, match=message):
            one.set_weights({"b": [5.0], **bad})
    np.testing.assert_allclose(one.predict({"x": x})["y"], x @ [[1], [2], [3]], atol=1e-6)
    assert float(one.step((x, x @ [[1], [2], [3]]))) < 1e-12


def test_the_command_line_reaches_all_of_it(tmp_path, monkeypatch):
    pytest.importorskip("tensorboardX")
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "model.onnx")
    np.savez("data.npz", **classification())
    flags = """train model.onnx data.npz --loss cross_entropy -o out.onnx --backend standard --epochs 4 --optimizer lion
        --rate first* 3 --moving-average 0.5 --plateau 0 --validation 0.3 --metrics f1 --monitor val_f1 --tensorboard logs"""
    assert main(flags.split()) == 0
    chain = optim.chain(optim.Rates({"first*": 3}), optim.MovingAverage(0.5), optim.Lion())
    one, plateau = (
        trainer(network(), loss="cross_entropy", optimizer=chain),
        callbacks.ReduceOnPlateau("val_f1", patience=0),
    )
    one.fit("data.npz", 4, validation=0.3, metrics="f1", callbacks=plateau, progress=False)
    assert_same_bits(initializers(onnx.load("out.onnx")), initializers(one.export()))
    assert one.lr < 1e-4
    assert any((tmp_path / "logs").iterdir())
