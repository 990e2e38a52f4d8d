import json

import numpy as np
import onnx
import pytest

import ort_ops
from ort_ops.cli import main
from tests.helpers import normal


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "0")  # so that the command's setting is undone
    g = ort_ops.Builder()
    hidden = g.MatMul(g.input("x", "float32", ["n", 64]), g.weight("w", normal(64, 4096)), name="/body/wide/MatMul")
    hidden = g.Atan(g.Tanh(hidden, name="/body/wide/Tanh"), name="/body/odd/Atan")
    onnx.save(
        g.model(y=g.MatMul(hidden, g.weight("v", normal(4096, 2)), name="/head/MatMul")), path := tmp_path / "m.onnx"
    )
    return str(path)


def test_time_and_memory_are_shown_by_the_models_layers(model, device_backend, capsys, tmp_path):
    assert (
        main(
            ["profile", model, "--batch-size", "256", "--backend", device_backend, "--trace", str(tmp_path / "t.json")]
        )
        == 0
    )
    layers, unfused = capsys.readouterr().out.split("By layer")[1].split("Not fused")
    rows = {name: figures for name, *figures in map(str.split, layers.strip().splitlines()[2:])}
    assert {"body.wide", "body.odd", "head", "(update)", "(loss)"} <= rows.keys()
    assert sum(float(share.rstrip("%")) for _, share, _ in rows.values()) == pytest.approx(100, abs=1)
    assert float(rows["body.wide"][2]) >= 4  # Tanh's output, 256 x 4096 floats, waits for the gradient
    assert (
        "Atan" in unfused
        and "'body.odd'" in unfused
        and "no form of this operator" in unfused
        and "Tanh" not in unfused
    )
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert any("Tanh" in event["args"]["operators"] for event in events if event["name"] == "Region")


def test_a_batch_from_a_file_and_shorter_names(model, capsys, tmp_path):
    np.savez(tmp_path / "batch.npz", x=normal(5, 64), target=np.array([0, 1, 1, 0, 1]))
    assert (
        main(["profile", model, "--feeds", str(tmp_path / "batch.npz"), "--loss", "cross_entropy", "--depth", "1"]) == 0
    )
    assert "\n  body " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--backend", "standard"], "back end cpu or cuda"),
        (["--length", "0"], "at least 1"),
        (["--trace", "MODEL"], "m.onnx"),
    ],
)
def test_what_cannot_be_profiled_is_named(model, options, message, capsys):
    assert main(["profile", model, *(model if each == "MODEL" else each for each in options)]) == 1
    assert message in capsys.readouterr().err
