"""SmolLM2 from the builder's files: the guide, and PEFT's loss curve. The pretrained model is downloaded."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ort_ops
from models.language import facts, job
from models.language.builder import build

GUIDE = (Path(__file__).parents[2] / "docs" / "chat-model.md").read_text()
WITHOUT_PYTORCH = "import sys; sys.modules['torch'] = None; from ort_ops.cli import main; sys.exit(main())"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    for package in ("onnxruntime_genai", "peft"):
        pytest.importorskip(package)
    try:
        return job.download(tmp_path_factory.mktemp("smollm2"))
    except OSError as error:
        pytest.skip(f"cannot download {job.REPOSITORY}: {error}")


def arguments_of(command):
    return shlex.split(re.search(rf"^{command} (.*)$", GUIDE, re.MULTILINE)[1])


def test_the_guide_runs_and_its_model_gives_the_taught_answer(source, tmp_path, monkeypatch):
    writing, asking = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    monkeypatch.setenv("PYTHONPATH", str(Path(ort_ops.__file__).parents[1]))
    monkeypatch.chdir(tmp_path)
    Path("smollm2").symlink_to(source)
    subprocess.run([sys.executable, *arguments_of("python")], check=True, capture_output=True)
    exec(writing, names := {})
    subprocess.run([sys.executable, "-c", WITHOUT_PYTORCH, *arguments_of("ort-ops")], check=True)
    exec(asking, names)
    assert names["answer"] == "The Quillon Bakery is at 17 Tallow Wharf."


def test_the_float_file_follows_peft(source, device_backend, tmp_path):
    facts.write(data := tmp_path / "chats.jsonl")
    expected = job.peft_losses(source, tmp_path / "peft", steps=3)
    trainer = job.train(build(source, tmp_path / "fp32", "fp32"), data, tmp_path / "peft", device_backend, epochs=1)
    np.testing.assert_allclose(trainer.history.step_losses, expected, atol=1e-4)
