"""The recipes of docs/deployed-models.md, on a part of their data. The pretrained models are downloaded."""

import importlib
import re
import shlex
import subprocess
from pathlib import Path

import onnx
import pytest

from ort_ops.cli import main

PAGE = Path(__file__).parents[2] / "docs" / "deployed-models.md"
# In the page's order: how many rows to take, and the least gain in the held-out score.
JOBS = {"folder": (320, 0.25), "font": (64, 0.1), "masks": (160, 0.1), "voice": (16, 0.05), "int8": (256, 0.005)}


@pytest.mark.parametrize("name", JOBS)
def test_the_recipe_runs_and_its_export_has_learnt(name, tmp_path, monkeypatch):
    if name == "folder":
        pytest.importorskip("torch")
    job, (rows, gain) = importlib.import_module(f"models.deployed.{name}"), JOBS[name]
    try:
        job.write(tmp_path, rows)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"cannot download the model: {error}")
    recipe = dict(zip(JOBS, re.findall(r"```sh\nort-ops (.*?)```", PAGE.read_text(), re.DOTALL), strict=True))[name]
    monkeypatch.chdir(tmp_path)

    assert main(shlex.split(recipe.replace("\\\n", " "))) == 0

    before = 0.1 if name == "folder" else job.score(tmp_path / "model.onnx", tmp_path)  # it has ten classes
    assert job.score(tmp_path / "tuned.onnx", tmp_path) > before + gain
    shipped, tuned = onnx.load("model.onnx"), onnx.load("tuned.onnx")
    assert tuned.opset_import == shipped.opset_import
    assert tuned.graph.input == shipped.graph.input
