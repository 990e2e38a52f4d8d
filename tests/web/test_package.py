"""Runs api.test.mjs on the packed package, with the Python Trainer's answers to compare with."""

import json
import os
import shutil
import subprocess

import numpy as np
import onnx
import pytest
import safetensors.numpy

import ort_ops
from ort_ops import optim
from tests import helpers

CLASSES = {"loss": "cross_entropy", "lr": 0.01}
STEPS = {
    "network": (helpers.network(), CLASSES),
    "open-ended": (
        helpers.network(),
        {**CLASSES, "optimizer": optim.chain(optim.Accumulate(3), optim.Linear(), "adam")},
    ),
    "linear": (helpers.linear(), {"loss": "mse"}),
    "binary": (helpers.linear(), {"loss": "binary_cross_entropy"}),
    "tokens": (helpers.stack(1), CLASSES),
}


def trainer(name):
    return helpers.trainer(STEPS[name][0], **STEPS[name][1])


def messages(x):
    one, batch, found = trainer("network"), {"x": x[:2], "target": [0, 1]}, {}
    one.step(batch)
    changes = {
        "label": {"target": [0, 3]},
        "nan": {"x": [x[0], [0, np.nan, 0]]},
        "shape": {"x": [[1, 2]]},
        "rows": {"target": [0]},
    }
    for name, change in changes.items():
        with pytest.raises(ort_ops.Error) as raised:
            one.step(batch | change)
        found[name] = str(raised.value)
    return found


@pytest.fixture(scope="module")
def folder(project, tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("steps"), helpers.classification(47)
    for name, (model, options) in STEPS.items():
        ort_ops.training_model(model, runtime="web", path=folder / f"{name}.onnx", **options)
    onnx.save(helpers.network(), folder / "model.onnx")
    ort_ops.training_model(helpers.network(), path=folder / "native.onnx", **CLASSES)
    stored = (folder / "network.onnx").read_bytes()
    (folder / "newer.onnx").write_bytes(stored.replace(b'"format_version": 1', b'"format_version": 2'))
    stripped = onnx.load(folder / "network.onnx")
    del stripped.training_info[:]
    onnx.save(stripped, folder / "stripped.onnx")

    one = trainer("network")
    one.fit(data, batch_size=10, progress=False)
    one.save(folder / "run")
    shutil.copy(next((folder / "run").glob("*.safetensors")), folder / "checkpoint.safetensors")
    weights = {f"weight/{name}": np.ones(array.shape) for name, array in one.weights().items()}
    safetensors.numpy.save_file(weights, folder / "weights.safetensors")
    history = trainer("open-ended").fit(data, 2, 10, shuffle=False, validation=data, metrics="accuracy", progress=False)
    answers = {
        **{name: array.tolist() for name, array in data.items()},
        "history": [{name: row[name] for name in row if name != "lr"} for row in history],  # only Python notes the rate
        "values": trainer("linear").evaluate(data, metrics=["mae", "rmse"]),
        "binary": trainer("binary").evaluate({**data, "target": data["target"] % 2}, metrics="accuracy"),
        "messages": messages(data["x"]),
    }
    (folder / "python.json").write_text(json.dumps(answers))
    return folder


@pytest.mark.parametrize("module", ["onnxruntime-node", "onnxruntime-web"])
def test_the_api(module, project, folder):
    environment = {**os.environ, "RUNTIME": module, "FOLDER": str(folder)}
    command = ["node", "--test-reporter=spec", project / "api.test.mjs"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "fail 0" in done.stdout and "pass 0" not in done.stdout
