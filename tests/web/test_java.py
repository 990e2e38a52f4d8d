"""examples/Train.java on ONNX Runtime's Java binding."""

import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.serving.test_other_runtimes import installation
from tests.web.cases import cases, losses_of


@pytest.mark.parametrize("name", ["network", "cnn"])
def test_the_loss_falls_and_the_state_goes_on_in_python(name, tmp_path):
    binding = installation("ORT_OPS_JAVA_BINDING", "a folder that .ci/build-java-binding made")
    case = cases()[name]
    onnx.save(case.file(), tmp_path / "step.onnx")
    inputs = []
    for key, array in case.batches[0].items():
        array.astype(np.int32 if array.dtype.kind == "i" else np.float32).tofile(tmp_path / key)
        inputs.append(f"{key}={'x'.join(map(str, array.shape))}={key}")
    java = ["java", "-cp", binding / "classes", f"-Donnxruntime.native.path={binding}"]
    program = [Path(__file__).parents[2] / "examples/Train.java", "step.onnx", "20", "state", *inputs]
    environment = {**os.environ, "LD_LIBRARY_PATH": str(binding)}
    done = subprocess.run([*java, *program], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    losses, trainer = list(map(float, done.stdout.split())), case.trainer()
    assert losses[-1] < 0.8 * losses[0]
    trainer.load_state(tmp_path / "state")
    losses += losses_of(trainer, case.batches[:1], 5)
    assert losses == pytest.approx(losses_of(case.trainer(), case.batches[:1], 25), abs=1e-4)
