"""Trainer.state and Trainer.load_state."""

import numpy as np
import pytest
import safetensors.numpy

import ort_ops
from tests import helpers

BATCH = helpers.classification(8)


def trained(steps, backend="standard", batch=BATCH):
    trainer = helpers.trainer(helpers.network(), backend, loss="cross_entropy")
    for _ in range(steps):
        trainer.step(batch)
    return trainer


@pytest.mark.parametrize("form", ["dict", "bytes", "path"])
def test_a_run_goes_on_from_its_state(form, device_backend, tmp_path):
    first, second = trained(3, device_backend), trained(1, device_backend)
    safetensors.numpy.save_file(first.state(), path := tmp_path / "state")
    second.load_state({"dict": first.state(), "bytes": path.read_bytes(), "path": path}[form])
    assert float(second.step(BATCH)) == float(first.step(BATCH)) and second.steps == 4
    helpers.assert_same_bits(second.state(), first.state())


def test_a_server_averages_its_clients_weights():
    clients = [trained(2, batch=helpers.classification(rows)).state() for rows in (5, 9)]
    server = trained(1)
    before = server.state()
    means = {name: (clients[0][name] + clients[1][name]) / 2 for name in before if name.startswith("weight/")}
    server.load_state(means)
    helpers.assert_same_bits(server.state(), before | means)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight/norm.shift": None}, "lacks 'weight/norm.shift'"),
        ({"state/updates": None}, "lacks 'state/updates'"),
        ({"weight/norm.shfit": np.ones(8)}, "has 'weight/norm.shfit'.*'weight/norm.shift'"),
        ({"weight/norm.shift": np.ones(1)}, r"has shape \[1\], but needs \[8\]"),
        ({"weight/norm.shift": np.full(8, np.nan)}, r"shift\[0\] is nan"),
        ({"state/step": np.array(1.5)}, "1.5, which the model's int64 cannot hold"),
        ({"state/step": np.array(-1)}, "cannot be negative"),
    ],
)
def test_a_bad_state_changes_nothing(change, message):
    trainer = trained(0)
    before = trainer.state()
    with pytest.raises(ort_ops.Error, match=message):
        trainer.load_state({name: x for name, x in (trained(1).state() | change).items() if x is not None})
    helpers.assert_same_bits(trainer.state(), before)


def test_a_file_that_is_no_state_is_named(tmp_path):
    trainer = trained(0)
    stored = safetensors.numpy.save(trainer.state())
    for source, message in [
        (stored[:-1], "not a whole safetensors file"),
        (b"", "not a whole safetensors file"),
        (tmp_path, "is a folder. Trainer.load"),
        (tmp_path / "missing", "Cannot read"),
        (3, "this is int"),
    ]:
        with pytest.raises(ort_ops.Error, match=message):
            trainer.load_state(source)
