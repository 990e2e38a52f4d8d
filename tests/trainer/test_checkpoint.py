import json
import os
import shutil
import signal

import onnx
import pytest

import ort_ops
from ort_ops import optim
from tests.helpers import assert_same_bits, classification, linear, load, network, regression, trainer

DATA = classification(rows=50)
FIT = {"epochs": 3, "batch_size": 8, "validation": 0.2, "patience": 2, "progress": False}


def elaborate(backend="standard"):
    """Dropout, BatchNormalization, a loss that cannot be pickled, and every kind of optimiser state."""
    loss = ort_ops.losses.CrossEntropy() + 0.01 * ort_ops.losses.Custom(lambda y: y * y, target=None)
    return trainer(
        network(),
        backend,
        loss=loss,
        optimizer=optim.chain(optim.Accumulate(2), optim.AdamW(0.05), optim.Cosine()),
        seed=3,
    )


@pytest.fixture(autouse=True)
def hearing_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield
    signal.signal(signal.SIGINT, before)


def interrupt_during(monkeypatch, one, step):
    """Sends this process a real Ctrl-C in the middle of a step."""
    advance = one._stepper.state.advance

    def interrupted(batch):
        outcome = advance(batch)
        if one.steps + 1 == step:
            signal.raise_signal(signal.SIGINT)
        return outcome

    monkeypatch.setattr(one._stepper.state, "advance", interrupted)


@pytest.mark.parametrize("step", [3, 5, 13])
def test_ctrl_c_saves_and_resuming_gives_the_bits_of_an_unbroken_run(step, tmp_path, monkeypatch, device_backend):
    unbroken, broken = elaborate(device_backend), elaborate(device_backend)
    unbroken.fit(DATA, **FIT)
    interrupt_during(monkeypatch, broken, step)
    with pytest.raises(KeyboardInterrupt):
        broken.fit(DATA, **FIT, checkpoint=tmp_path)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    resumed = load(tmp_path, device_backend)
    assert resumed.steps == step
    resumed.fit(DATA, **FIT)
    assert_same_bits(resumed.weights(), unbroken.weights())
    assert list(resumed.history) == list(unbroken.history)
    assert resumed.history.step_losses == unbroken.history.step_losses
    assert resumed.export() == unbroken.export()


def test_ctrl_c_while_waiting_for_data_saves_even_without_a_checkpoint_folder(tmp_path, monkeypatch, capsys):
    def batches():
        yield from [DATA, DATA]
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    one, unbroken = (trainer(network(), loss="cross_entropy") for _ in range(2))
    with pytest.raises(KeyboardInterrupt):
        one.fit(batches())
    (folder,) = tmp_path.iterdir()
    assert folder.name in capsys.readouterr().err
    resumed, whole = load(folder), [DATA, DATA, classification(7)]
    resumed.fit(iter(whole))
    unbroken.fit(whole)
    assert_same_bits(resumed.weights(), unbroken.weights())


def test_epochs_split_over_a_save_are_those_of_one_call(tmp_path):
    first, whole = (trainer(network(), loss="cross_entropy", labels=["a", "b", "c"]) for _ in range(2))
    first.lr = whole.lr = 0.03
    first.fit(DATA, epochs=1)
    first.save(tmp_path)
    second = load(tmp_path)
    second.fit(DATA, epochs=2)
    whole.fit(DATA, epochs=3)
    assert_same_bits(second.weights(), whole.weights())
    assert second.labels == ["a", "b", "c"]


def test_another_number_of_epochs_after_an_interruption_counts_from_there(tmp_path, monkeypatch):
    one = trainer(network(), loss="cross_entropy")
    interrupt_during(monkeypatch, one, 7)
    with pytest.raises(KeyboardInterrupt):
        one.fit(DATA, epochs=9, checkpoint=tmp_path)
    assert load(tmp_path).fit(DATA, epochs=2)["step"] == [2, 4, 6, 8, 10]


def test_resuming_on_other_data_warns_and_starts_the_epoch_again(tmp_path, monkeypatch):
    one = trainer(network(), loss="cross_entropy")
    interrupt_during(monkeypatch, one, 2)
    with pytest.raises(KeyboardInterrupt):
        one.fit(DATA, batch_size=10, checkpoint=tmp_path)
    with pytest.warns(UserWarning, match="starts again"):
        assert load(tmp_path).fit(DATA, batch_size=25)["step"] == [4]


@pytest.mark.parametrize("same_run", [True, False])
def test_a_kill_at_any_moment_of_a_save_leaves_a_whole_checkpoint(same_run, tmp_path, monkeypatch):
    folder, old = tmp_path / "run", trainer(linear(), loss="mse")
    old.save(folder)
    weights = {0: old.weights()}
    new = old if same_run else trainer(linear(), loss="l1")
    new.step(regression())
    weights[1], moments = new.weights(), []

    def watched(function):
        def call(*arguments, **keywords):
            moments.append(shutil.copytree(folder, tmp_path / f"killed{len(moments)}"))
            return function(*arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
        new.save(folder)

    survivors = [load(moment) for moment in moments]
    assert {each.steps for each in survivors} == {0, 1}
    for each in survivors:
        assert_same_bits(each.weights(), weights[each.steps])
    new.save(moments[0])
    assert len(list(moments[0].iterdir())) == 3  # what the kill left behind is cleared away


def test_saving_touches_nothing_that_is_not_ours(tmp_path):
    one = trainer(linear(), loss="mse")
    (tmp_path / "notes.txt").write_text("mine")
    one.save(tmp_path)
    one.save(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    (tmp_path / "checkpoint.json").write_text('{"from": "another tool"}')
    with pytest.raises(ort_ops.Error, match="not an ort-ops checkpoint"):
        one.save(tmp_path)
    with pytest.raises(ort_ops.Error, match="Cannot write"):
        one.save(tmp_path / "notes.txt")


def test_a_checkpoint_does_not_need_the_files_of_its_model(tmp_path):
    (source := tmp_path / "source").mkdir()
    onnx.save(linear(inputs=400), source / "model.onnx", save_as_external_data=True)
    one = trainer(source / "model.onnx", loss="mse", frozen="w")
    one.save(tmp_path / "run")
    expected = float(one.step(regression(inputs=400)))
    shutil.rmtree(source)
    load(tmp_path / "run").save(tmp_path / "run")
    assert load(tmp_path / "run").step(regression(inputs=400)) == expected


def test_a_damaged_or_newer_checkpoint_gets_a_message(tmp_path):
    trainer(linear(), loss="mse").save(tmp_path)
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        whole = path.read_bytes()
        for damage in (
            lambda p=path, w=whole: p.write_bytes(w[: len(w) // 2]),
            lambda p=path: p.write_bytes(b""),
            path.unlink,
        ):
            damage()
            with pytest.raises(ort_ops.Error, match="checkpoint"):
                load(tmp_path)
        path.write_bytes(whole)
    manifest = tmp_path / "checkpoint.json"
    whole = json.loads(manifest.read_text())
    for edit, message in [
        ({"format_version": 99}, "format 99.*Upgrade ort-ops"),
        ({"seed": "3"}, "'seed' in checkpoint.json cannot be '3'"),
        ({"state": "../other.safetensors"}, "not a checkpoint's"),
    ]:
        manifest.write_text(json.dumps(whole | edit))
        with pytest.raises(ort_ops.Error, match=message):
            load(tmp_path)


def test_every_file_that_was_changed_in_place_is_named(tmp_path):
    (tmp_path / "source").mkdir()
    onnx.save(linear(inputs=4000), tmp_path / "source/model.onnx", save_as_external_data=True)
    one = trainer(tmp_path / "source/model.onnx", loss="mse")
    for _ in range(2):  # the second save leaves the graphs as they are
        one.step(regression(inputs=4000))
        one.save(tmp_path / "run")
    paths = [path for path in (tmp_path / "run").rglob("*") if path.is_file() and path.suffix != ".json"]
    assert len(paths) == 5
    for path in paths:
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
        with pytest.raises(ort_ops.Error, match=f"{path.name}' is damaged"):
            load(tmp_path / "run")
        path.write_bytes(whole)
    assert load(tmp_path / "run").steps == 2


def test_fit_keeps_off_the_checkpoint_of_another_run(tmp_path):
    first = trainer(linear(), loss="mse")
    first.fit(regression(), 2, checkpoint=tmp_path)
    other = trainer(linear(), loss="mse")
    with pytest.raises(ort_ops.Error, match=r"checkpoint of another run.*Trainer\.load"):
        other.fit(regression(), checkpoint=tmp_path)
    assert (other.steps, load(tmp_path).steps) == (0, 2)
    for own in (first, load(tmp_path)):
        own.fit(regression(), checkpoint=tmp_path)
