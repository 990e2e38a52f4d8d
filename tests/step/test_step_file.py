"""The step as a file, in ONNX Runtime alone."""

import json

import numpy as np
import onnx
import pytest

import ort_ops
from tests.helpers import (
    assert_same_bits,
    classification,
    initializers,
    linear,
    network,
    normal,
    plain_session,
    regression,
    trainer,
)


def run_step(session, state, batch):
    results = dict(zip((port.name for port in session.get_outputs()), session.run(None, state | batch), strict=True))
    return results.pop("loss"), results.pop("status"), {k.removeprefix("next/"): v for k, v in results.items()}


def carried_state(step):
    return {name: array for name, array in initializers(step).items() if name.startswith(("weight/", "state/"))}


@pytest.mark.parametrize(
    ("model", "loss", "batch"), [(network(), "cross_entropy", classification()), (linear(), "smooth_l1", regression())]
)
def test_plain_onnx_runtime_trains_from_the_carried_state_as_the_trainer_does(model, loss, batch):
    before = model.SerializeToString()
    step, ours, state = ort_ops.training_model(model, loss=loss, lr=0.1), trainer(model, loss=loss, lr=0.1), {}
    onnx.checker.check_model(step, full_check=True)
    session = plain_session(step)
    assert [port.name for port in session.get_inputs()] == ["x", "target"]
    for _ in range(3):
        value, status, state = run_step(session, state, batch)
        assert value == pytest.approx(float(ours.step(batch)), rel=1e-5)
        assert not status.any()
    assert state.keys() == carried_state(step).keys()
    assert state["state/step"] == 3
    for name, array in ours.weights().items():
        np.testing.assert_allclose(state[f"weight/{name}"], array, atol=1e-5)
    assert model.SerializeToString() == before


@pytest.mark.parametrize(
    ("loss", "x", "target", "message"),
    [
        ("modified_huber", 1, 0.5, r"ModifiedHuberLoss 'loss': Y[2] is 0.5, but labels must be 0 or 1."),
        ("mse", np.nan, 0, "The loss is nan."),
    ],
)
def test_status_reports_a_fault_and_holds_back_every_update(loss, x, target, message):
    step = ort_ops.training_model(linear(), loss=loss)
    batch = {"x": np.ones((4, 3), np.float32), "target": np.zeros((4, 1), np.float32)}
    batch["x"][2], batch["target"][2] = x, target
    _, (code, index, found, other), state = run_step(plain_session(step), {}, batch)

    metadata = {entry.key: entry.value for entry in step.metadata_props}
    assert metadata["ort_ops.format_version"] == "1"
    template = json.loads(metadata["ort_ops.step"])["messages"][int(code) - 1]
    assert template.format(index=int(index), found=found, other=other).startswith(message)
    assert_same_bits(state, carried_state(step))


@pytest.mark.parametrize("loss", ["mse", "l1", "smooth_l1", "modified_huber", "binary_cross_entropy", "cross_entropy"])
def test_a_batch_with_no_rows_gives_zero_and_changes_nothing(loss):
    target = np.zeros(0, np.int64) if loss == "cross_entropy" else np.zeros((0, 3), np.float32)
    batch = {"x": np.zeros((0, 3), np.float32), "target": target}
    step = ort_ops.training_model(network(), loss=loss)
    value, status, state = run_step(plain_session(step), {}, batch)
    assert value == 0
    assert not status.any()
    assert_same_bits(state, carried_state(step))

    ours = trainer(network(), loss=loss)
    before = ours.weights()
    assert float(ours.step(batch)) == 0
    assert_same_bits(ours.weights(), before)


def test_frozen_parts_cost_no_gradient_work():
    def products(**options):
        g = ort_ops.Builder()
        x = g.input("x", "float32", ["n", 4])
        for layer in range(5):
            x = g.Tanh(x @ g.weight(f"w{layer}", normal(4, 4, seed=layer)))
        step = ort_ops.training_model(g.model(y=x), loss="mse", **options)
        return sum(node.op_type.startswith("Linear") for node in step.graph.node), {v.name for v in step.graph.input}

    assert products()[0] == 5 + 5 + 4
    count, inputs = products(trainable="w4")
    assert count == 5 + 1
    assert not any("w0" in name for name in inputs)


def test_a_step_is_not_written_over_its_model_or_trained_again(tmp_path):
    onnx.save(linear(), path := tmp_path / "model.onnx")
    with pytest.raises(ort_ops.Error, match="would overwrite the input"):
        ort_ops.training_model(path, loss="mse", path=path)
    ort_ops.training_model(path, loss="mse", path=tmp_path / "step.onnx")
    with pytest.raises(ort_ops.Error, match="already a training step"):
        trainer(tmp_path / "step.onnx", loss="mse")
