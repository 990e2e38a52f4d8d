"""The models in models/, against PyTorch and scikit-learn."""

import numpy as np
import pytest

import ort_ops
from models.__main__ import TASKS, plain_predictions


@pytest.mark.parametrize("name", ["diabetes", "breast_cancer", "digits"])
def test_fifty_steps_match_pytorch_in_each_loss_and_the_final_weights(name, device_backend):
    pytorch = pytest.importorskip("models.pytorch")
    task = TASKS[name]()
    trainer = ort_ops.Trainer(task.model, device_backend, threads=1, **task.options)
    twin = pytorch.twin(name, task, trainer.weights())
    batches = [batch for epoch in range(task.epochs) for batch in task.batches(epoch)][:50]

    losses = [float(trainer.step(batch)) for batch in batches]

    np.testing.assert_allclose(losses, twin.train(task, steps=50), rtol=1e-4)
    weights = trainer.weights()
    assert weights.keys() == twin.weights.keys()
    for key, expected in twin.weights.items():
        np.testing.assert_allclose(weights[key], expected.detach().numpy(), rtol=1e-4, atol=1e-5, err_msg=key)
    np.testing.assert_allclose(
        plain_predictions(trainer, task).reshape(-1), twin.predict(task.test_inputs).reshape(-1), rtol=1e-4, atol=1e-4
    )


def held_out_score(task, backend):
    trainer = ort_ops.Trainer(task.model, backend, threads=1, **task.options)
    trainer.fit(task.batches, task.epochs, progress=False)
    return task.score(plain_predictions(trainer, task), task.test["target"])


def test_the_regressor_is_level_with_huber_regressor(device_backend):
    task = TASKS["diabetes"]()
    assert held_out_score(task, device_backend) < 1.02 * task.baselines["HuberRegressor"]()


def test_the_classifier_is_level_with_sgd_classifier(device_backend):
    task = TASKS["breast_cancer"]()
    assert held_out_score(task, device_backend) > task.baselines["SGDClassifier"]() - 0.02


def test_the_convolutional_network_reads_digits(device_backend):
    assert held_out_score(TASKS["digits"](), device_backend) > 0.97


def test_the_convolutional_network_resumes_to_the_same_bits(tmp_path, device_backend):
    task = TASKS["digits"]()
    first = ort_ops.Trainer(task.model, device_backend, threads=1, **task.options)
    first.save(tmp_path)
    second = ort_ops.Trainer.load(tmp_path, device_backend, threads=1)
    for trainer in (first, second):
        trainer.fit(task.train, progress=False)
    assert first.export() == second.export()
