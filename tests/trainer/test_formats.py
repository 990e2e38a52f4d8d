"""Files of format 1, as earlier releases wrote them. Users hold such files: never write these again."""

import shutil
from pathlib import Path

import numpy as np

import ort_ops
from tests.helpers import load, predict

FILES = Path(__file__).parent / "format_1"


def test_a_checkpoint_from_the_middle_of_an_epoch_resumes_and_is_saved_again(backend, tmp_path):
    """It has adapters, Dropout, BatchNormalization, a custom loss, accumulation, a schedule and early stopping."""
    recorded, folder = np.load(FILES / "expected.npz"), shutil.copytree(FILES / "checkpoint", tmp_path / "run")
    trainer = load(folder, backend)
    assert (trainer.steps, trainer.labels) == (7, ["a", "b", "c"])
    history = trainer.fit((recorded["x"], recorded["target"]), 3, 8, validation=0.2, patience=2, checkpoint=folder)
    np.testing.assert_allclose(history["val_loss"], recorded["val_loss"], rtol=1e-4)
    np.testing.assert_allclose(predict(load(folder).export(), x=recorded["x"]), recorded["logits"], atol=1e-4)


def test_a_step_file_trains(backend):
    """y = x w from w = 0, under smooth L1 and SGD with a rate and a momentum of 0.5."""
    session, state, found = ort_ops.session(FILES / "step.onnx", backend), {}, []
    batch = {"x": np.ones((2, 1), np.float32), "target": np.full((2, 1), 3, np.float32)}
    for _ in range(2):
        results = dict(
            zip((port.name for port in session.get_outputs()), session.run(None, state | batch), strict=True)
        )
        state = {name.removeprefix("next/"): value for name, value in results.items() if name.startswith("next/")}
        found += [results["loss"].item(), state["weight/w"].item()]
    assert found == [2.5, 0.5, 2.0, 1.25]


def test_a_checkpoint_with_fused_operators_resumes(backend):
    """It has convolution, BatchNorm, pooling, attention, LayerNorm, GELU and Dropout, at the precision float16."""
    recorded, trainer = np.load(FILES / "fused_expected.npz"), load(FILES / "fused_checkpoint", backend)
    batch = {name: recorded[name] for name in ("x", "target")}
    assert trainer.steps == 3
    np.testing.assert_allclose([float(trainer.step(batch)) for _ in range(5)], recorded["losses"], rtol=1e-2)


def test_adapters_on_four_bit_weights_resume_and_export(backend):
    recorded, trainer = np.load(FILES / "quantised_expected.npz"), load(FILES / "quantised_checkpoint", backend)
    batch = {name: recorded[name] for name in ("x", "target")}
    np.testing.assert_allclose([float(trainer.step(batch)) for _ in range(3)], recorded["losses"], rtol=1e-4)
    np.testing.assert_allclose(predict(trainer.export(), x=recorded["x"]), recorded["logits"], atol=1e-4)
